"""Reads a Deployment, a StatefulSet or a Pod."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from autotune.manifest.document import Node
from autotune.manifest.service import Mount, Service

_SCALED = ("Deployment", "StatefulSet", "ReplicaSet", "Rollout")
_STARTS_VLLM = re.compile(r"\bvllm\s+serve\b|\bvllm\.entrypoints\.")
_GPU = re.compile(r"[\w.]+/(gpu|mig-.*)")


def services(resource: Node, others: list[Node]) -> Iterator[Service]:
    kind, name = resource["kind"].text, resource["metadata name"].text
    if kind not in ("Pod", "DaemonSet", *_SCALED):
        return
    pod = resource["spec" if kind == "Pod" else "spec template spec"]
    engines = list(filter(runs_vllm, pod["containers"].items))
    for container in engines:
        yield of_container(
            name if len(engines) == 1 else f"{name}/{container['name'].text}",
            container,
            pod,
            replicas=resource["spec replicas"] if kind in _SCALED else None,
            is_autoscaled=any(each["spec scaleTargetRef name"].text == name for each in others),
        )


def runs_vllm(container: Node) -> bool:
    command, arguments, image = words(container["command"]), words(container["args"]), container["image"].text
    if _STARTS_VLLM.search(" ".join([*command, *arguments])):
        return True
    is_vllms = "vllm" in image.rpartition("/")[2] and "router" not in image
    return is_vllms or (not command and any(re.match(r"--(model(=|$)|max.model.len)", each) for each in arguments))


def of_container(
    name: str, container: Node, pod: Node, replicas: Node | None = None, is_autoscaled: bool = False
) -> Service:
    command, arguments = container["command"], container["args"]
    every = [*command.items, *arguments.items]
    is_script = any(PurePosixPath(each.text).name in ("sh", "bash") for each in every[:2]) and len(every) > 2
    return Service(
        name=name,
        image=container["image"].text,
        entrypoint=words(command),
        arguments=words(arguments),
        env=container["env"],
        env_from=container["envFrom"].items,
        gpus=gpus_of(container["resources"]),
        memory=container["resources limits memory"].text,
        mounts=mounts_of(container["volumeMounts"], pod["volumes"]),
        flag_places=every[-1:] if is_script else [command, arguments] if arguments or not command else [command],
        replicas=replicas,
        is_autoscaled=is_autoscaled,
        probes=container,
    )


def words(node: Node) -> list[str]:
    return [each.text for each in node.items]


def gpus_of(resources: Node) -> int:
    asked = resources["requests"].entries | resources["limits"].entries
    return sum(each.number() for name, each in asked.items() if _GPU.fullmatch(name))


def mounts_of(mounts: Node, volumes: Node) -> list[Mount]:
    """A volume that the pod does not declare is one of a StatefulSet's claims."""
    declared = {each["name"].text: each for each in volumes.items}
    found = []
    for each in mounts.items:
        volume = declared.get(name := each["name"].text, each["volume"])
        source = next((key for key in volume.entries if key != "name"), "persistentVolumeClaim")
        path = each["mountPath"].text.rstrip("/")
        found.append(Mount(name, path, source, volume["hostPath path"].text, each["subPath"].text))
    return [each for each in found if each.path and each.path != "/dev/shm"]
