"""A service's variables, as far as its file and our own environment give them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.engine.credentials import is_secret
from autotune.errors import InputError
from autotune.manifest.document import Node
from autotune.manifest.reader import resources
from autotune.manifest.service import Service

_REFERENCE = re.compile(r"\$\$|\$\(([\w.-]+)\)")
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@dataclass
class Variables:
    exported: Mapping[str, str] | None
    """None if nothing will be launched, so that no value is needed."""
    values: dict[str, str] = field(default_factory=dict)
    """One from a Secret is `${NAME}`."""
    missing: dict[str, str] = field(default_factory=dict)
    """With where each comes from."""
    warnings: list[str] = field(default_factory=list)

    def expanded(self, word: str) -> str:
        """As Kubernetes expands `$(NAME)`. A credential that is a flag's whole value stays a reference."""

        def value(match: re.Match[str]) -> str:
            if not (name := match[1]):
                return "$"
            if name in self.missing:
                raise InputError(f"The command needs {name}, which comes from {self.missing[name]}.", f"Export {name}.")
            is_whole = re.fullmatch(rf"(--[\w-]+=)?{re.escape(match[0])}", word) and is_secret(name, "value")
            if self.exported and self.values.get(name) == f"${{{name}}}" and not is_whole:
                return self.exported[name]
            return self.values.get(name, match[0])

        return _REFERENCE.sub(value, word)

    def take_exported(self, name: str, source: str, *, hidden: bool) -> None:
        self.values.pop(name, None)
        if self.exported is None or (hidden and self.exported.get(name)):
            self.values[name] = f"${{{name}}}"
        elif name in self.exported and not hidden:
            self.values[name] = self.exported[name]
        else:
            self.missing[name] = source


def variables_of(service: Service, exported: Mapping[str, str] | None) -> Variables:
    found = Variables(exported, dict(service.fixed_env))
    maps = {
        each["metadata name"].text: each["data"]
        for each in resources(service.env.document)
        if each["kind"].text == "ConfigMap"
    }
    for each in service.env_from:
        _take_all(found, each, maps)
    for name, secret in service.secrets.items():
        found.take_exported(name, f"the Secret {secret}", hidden=True)
    of_the_pod = set()
    for each in service.env.items:
        name, source = each["name"].text, each["valueFrom"]
        secret, config = source["secretKeyRef name"].text, source["configMapKeyRef name"].text
        if not source:
            found.values[name] = found.expanded(each["value"].text)
        elif config in maps:
            found.values[name] = maps[config][source["configMapKeyRef key"].text].text
        elif secret or config:
            found.take_exported(
                name, f"the Secret {secret}" if secret else f"the ConfigMap {config}", hidden=bool(secret)
            )
        else:
            found.take_exported(name, "the pod itself", hidden=False)
            of_the_pod.add(name)
    found.values = {name: value for name, value in found.values.items() if _NAME.fullmatch(name)}
    found.warnings += [
        f"{name} comes from {source}, so trials run without it. To supply it, export {name}."
        for name, source in found.missing.items()
        if name not in of_the_pod
    ]
    return found


def _take_all(found: Variables, source: Node, maps: Mapping[str, Node]) -> None:
    if (name := source["configMapRef name"].text) in maps:
        found.values |= {source["prefix"].text + key: each.text for key, each in maps[name].entries.items()}
        return
    what = f"ConfigMap {name}" if name else f"Secret {source['secretRef name'].text}"
    found.warnings.append(
        f"The variables of the {what} are not known, so trials run without them. Give them as `env` in a study file."
    )
    if (found.exported or {}).get("HF_TOKEN") and not name:
        found.take_exported("HF_TOKEN", what, hidden=True)
