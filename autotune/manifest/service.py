"""One vLLM service of a manifest, in the terms of a container, whichever kind of file it is in."""

from dataclasses import dataclass, field

from autotune.manifest.document import Node


@dataclass(frozen=True)
class Manifest:
    """What the user said of it. A study stores this."""

    path: str
    service: str | None = None
    volumes: tuple[str, ...] = ()
    """Each is NAME=PATH."""


@dataclass(frozen=True)
class Mount:
    name: str
    path: str
    source: str
    """In words, such as `persistentVolumeClaim`."""
    host_path: str = ""
    sub_path: str = ""


@dataclass(frozen=True, kw_only=True)
class Service:
    name: str
    image: str
    """Empty if the cluster chooses it."""
    entrypoint: list[str]
    """Empty for the image's own."""
    arguments: list[str]
    env: Node
    env_from: list[Node] = field(default_factory=list)
    fixed_env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """Variables that come from a Secret, beside those of `env`, with its name."""
    written_secrets: list[str] = field(default_factory=list, repr=False)
    """Those that a chart would put into a Secret."""
    gpus: int = 0
    memory: str = ""
    mounts: list[Mount] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    # Where a patch goes.
    flag_places: list[Node]
    """Lists of words, and scalars of shell text. A new flag goes into the last."""
    flag_keys: dict[str, Node] = field(default_factory=dict)
    """The flags that have a key of their own."""
    model_place: Node | None = None
    """If the model is not among the words."""
    replicas: Node | None = None
    most_replicas: Node | None = None
    is_autoscaled: bool = False
    probes: Node | None = None
    """What has a `startupProbe` and a `livenessProbe`."""
    default_probe: dict[str, int] = field(default_factory=dict)
    """The start-up probe that it has where the file gives none."""
