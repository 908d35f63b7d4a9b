"""A manifest with the tuned settings, its replicas, and time enough to start."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from autotune.engine.command import CHECKPOINT, ServeCommand, Settings, describe_settings
from autotune.errors import InputError
from autotune.manifest.document import Document
from autotune.manifest.flags import edit_towards
from autotune.manifest.launching import as_written
from autotune.manifest.production_stack import PREFIX_CACHING
from autotune.manifest.reader import service_in
from autotune.manifest.service import Manifest, Service
from autotune.units import count, format_duration

_KUBERNETES_PROBE = {"initialDelaySeconds": 0, "periodSeconds": 10, "failureThreshold": 3}
_HANDLERS = ("httpGet", "tcpSocket", "exec", "grpc")
# Launches vary, so a probe that only just outlasts one is lengthened too.
_CLOSE, _ROOM = 0.8, 2
_EDITS_A_SETTING = 6


@dataclass
class Patch:
    manifest: Manifest
    before: Document
    after: Document
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, manifest: Manifest) -> "Patch":
        document = Document.read(Path(manifest.path))
        return cls(manifest, document, document)

    @property
    def service(self) -> Service:
        return service_in(self.after, self.manifest.service)

    @property
    def command(self) -> ServeCommand:
        return as_written(self.service, self.manifest)

    def set_flags(self, settings: Settings) -> None:
        """The file is read again after every edit, and only one that reads as the wanted command is kept."""
        caching = self.service.flag_keys.get(PREFIX_CACHING)
        if caching is not None and not caching.parent and self.command.with_settings(settings) != self.command:
            # The chart's first `vllmConfig` would turn it off.
            self.after = caching.set(True)
        wanted = self.command.with_settings(settings)
        for _ in range(_EDITS_A_SETTING * (len(settings) + 1)):
            if not (left := wanted.changes_from(now := self.command)):
                return
            name = CHECKPOINT if CHECKPOINT in left else next(iter(left))
            if not (edited := edit_towards(self.service, name, left[name], now.get(name))):
                break
            self.after = edited
        raise InputError(
            f"{self.manifest.path} has no place where a patch could set {describe_settings(left)}.",
            "It may come from a ConfigMap or a runtime. Make the change there; `autotune export` prints the command.",
        )

    def set_replicas(self, servers: int) -> None:
        service = self.service
        if service.replicas is None or service.is_autoscaled:
            why = "An autoscaler sets the replicas" if service.is_autoscaled else "It has no count of replicas"
            self.notes.append(f"{why}, so the patch does not. The target rate needs {count(servers, 'replica')}.")
            return
        if (now := service.replicas.number(1)) != servers:
            self.notes.append(f"Replicas go from {now} to {servers}, which counts no spare.")
            self.after = service.replicas.set(servers)
        if (most := self.service.most_replicas) and 0 < most.number() < servers:
            self.after = most.set(servers)

    def allow_start(self, launch_s: float) -> None:
        service = self.service
        startup, liveness = (service.probes and service.probes[each] for each in ("startupProbe", "livenessProbe"))
        probe = startup if startup or service.default_probe else liveness
        if not (probe or service.default_probe):
            return
        usual = _KUBERNETES_PROBE | service.default_probe
        delay, period, failures = (probe[key].number(each) if probe else each for key, each in usual.items())
        if launch_s <= _CLOSE * (allowed := delay + period * failures):
            return
        took = f"A launch took {format_duration(launch_s)}, and the probe gives up after {format_duration(allowed)}"
        if startup is None or (
            probe is liveness and probe and not startup and not any(map(probe.entries.get, _HANDLERS))
        ):
            self.notes.append(f"{took}. Lengthen the start-up probe.")
            return
        if probe is startup:
            self.after = startup["failureThreshold"].set(math.ceil((_ROOM * launch_s - delay) / max(period, 1)))
        elif probe:
            handler = {key: probe[key].plain for key in _HANDLERS if probe[key]}
            self.after = startup.set(
                handler | {"periodSeconds": 10, "failureThreshold": math.ceil(_ROOM * launch_s / 10)}
            )
        self.notes.append(f"{took}. The start-up probe now allows at least {format_duration(_ROOM * launch_s)}.")
