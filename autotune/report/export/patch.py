"""A unified diff of the manifest that runs the service."""

import difflib
import json
import os
import re
from dataclasses import replace
from pathlib import Path

from autotune.core.study import Study
from autotune.engine.command import Settings, describe_settings
from autotune.engine.credentials import is_secret
from autotune.engine.memory import COMPILERS
from autotune.engine.secrets import hide_secrets, may_hold_secret
from autotune.errors import InputError
from autotune.manifest.launching import differences
from autotune.manifest.patch import Patch
from autotune.manifest.service import Manifest
from autotune.report.export.recommendation import Recommendation
from autotune.verdict.fleet import fleets
from autotune.verdict.judge import judge

_PATH = re.compile(r"""(^|[="])(\.*/|~)""")


def patch_of(study: Study, chosen: Recommendation, path: str | None = None, service: str | None = None) -> Patch:
    """`path` and `service` take the place of the study's own."""
    patch, tuned = Patch.of(manifest_of(study, path, service)), tuned_settings(study, chosen.trial)
    if any(_PATH.search(str(value)) for value in tuned.values()):
        raise InputError(
            f"The recommendation names a folder of this machine: {describe_settings(tuned)}.",
            "Put that model where the cluster can read it, and copy the flags from `autotune export`.",
        )
    patch.set_flags(tuned)
    if changed := differences(patch.command, study.spec.given.with_settings(tuned)):
        raise InputError(
            f"{patch.manifest.path} is not what the study measured: it differs in {', '.join(changed)}.",
            "Name the right file with --manifest, or run a study of this one.",
        )
    own = {name: value for name, value in study.spec.baseline.changes_from(study.spec.given).items() if name.islower()}
    if own := {name: value for name, value in own.items() if name not in tuned}:
        patch.notes.append(
            f"It was measured with {describe_settings(own)}, for that host's sake. The patch has none of that."
        )
    verdict = judge(study)
    fleet = fleets(study, verdict)[1] if verdict and verdict.winner.number == chosen.trial else None
    if fleet and fleet.servers:
        patch.set_replicas(fleet.servers)
    elif study.spec.objective.target_rate:
        patch.notes.append("The replicas stay, since it is not known what one such server takes.")
    if launch_s := _launch_s(study, chosen.trial):
        patch.allow_start(launch_s)
    if re.search(r"^# Source: .*templates/", patch.before.text, re.MULTILINE):
        patch.notes.append("`helm template` wrote this file, so make the same change in the chart's values.")
    return patch


def manifest_of(study: Study, path: str | None, service: str | None) -> Manifest:
    stored = study.spec.manifest
    if not (path or stored):
        raise InputError("The study read no manifest, so there is no file to patch.", "Name it with --manifest FILE.")
    if path or not stored:
        return Manifest(path or "", service)
    there = Path(study.spec.folder, stored.path)
    return replace(
        stored, path=os.path.relpath(there) if there.exists() else stored.path, service=service or stored.service
    )


def tuned_settings(study: Study, trial: int) -> Settings:
    return {name: value for name, value in study.changes(study.trials[trial].command).items() if name != COMPILERS}


def render(patch: Patch) -> str:
    """Its path is from the folder that we are in, or else from the file's own."""
    path = Path(patch.manifest.path).resolve()
    if json.detect_encoding(path.read_bytes()) not in ("utf-8", "utf-8-sig"):
        raise InputError(f"git cannot patch {patch.manifest.path}, which is not UTF-8.", "Save it as UTF-8.")
    if not path.is_relative_to(Path.cwd()):
        patch.notes.append(f"Apply it in {path.parent}.")
    name = str(path.relative_to(Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent))
    if patch.before.text == patch.after.text:
        patch.notes.append(f"{name} needs no change, so the patch is empty.")
    hidden = hide_secrets(patch.command)[1]
    secrets = [*patch.service.written_secrets, *(value for key, value in hidden.items() if is_secret(key, value))]
    # git needs one line of context.
    for context in (3, 2, 1):
        text = _diff(patch, name, context)
        if not any(each in text for each in secrets) and (context == 1 or not may_hold_secret(text)):
            return text
    raise InputError(
        f"{name} has a secret on or beside a line that changes, so a patch would show it.",
        "Move it into a Secret, or copy the flags from `autotune export`.",
    )


def _diff(patch: Patch, name: str, context: int) -> str:
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", each.text) for each in (patch.before, patch.after))
    # A tab ends a name that has spaces.
    heading = name + "\t" * (" " in name)
    lines = difflib.unified_diff(before, after, f"a/{heading}", f"b/{heading}", n=context)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _launch_s(study: Study, trial: int) -> float:
    """The slowest, since a new pod has compiled nothing."""
    started = [each for each in study.launches if each.start_s]
    own = [each for each in started if each.command.key in (study.trials[trial].command.key, study.spec.baseline.key)]
    return max((each.start_s or 0 for each in own or started), default=0)
