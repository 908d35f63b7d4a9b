"""Finds the vLLM service among a file's documents."""

from autotune.errors import InputError
from autotune.manifest import kserve, pods, production_stack
from autotune.manifest.document import Document, Node
from autotune.manifest.service import Service

_READERS = (pods.services, production_stack.services, kserve.services)


def resources(document: Document) -> list[Node]:
    return [each for root in document.roots for each in root["items"].items or [root]]


def service_in(document: Document, wanted: str | None) -> Service:
    every, path = resources(document), document.path
    found = [each for node in every for services in _READERS for each in services(node, every)]
    if not found:
        raise _no_service(document, every)
    if len(chosen := [each for each in found if wanted in (None, each.name)]) == 1:
        return chosen[0]
    names = ", ".join(each.name for each in found)
    if not chosen:
        raise InputError(f"{path} has no vLLM service named {wanted}.", f"Give --service one of: {names}.")
    if wanted or len({each.name for each in found}) == 1:
        raise InputError(f"{path} has several services named {chosen[0].name}.", "Put the one in a file of its own.")
    raise InputError(f"{path} has {len(found)} vLLM services.", f"Give --service one of: {names}.")


def _no_service(document: Document, every: list[Node]) -> InputError:
    path, kinds = document.path, dict.fromkeys(filter(None, (each["kind"].text for each in every)))
    if any(each["services"] for each in every):
        return InputError(f"{path} is a Compose file.", f"Give it after `--`: -- docker compose -f {path} up SERVICE")
    if "Kustomization" in kinds or any(each["resources"].items for each in every):
        return InputError(
            f"{path} only names other files.", "Give the Deployment's, or the output of `kubectl kustomize`."
        )
    if kinds and "{{" not in document.text:
        return InputError(
            f"No container of {path} starts vLLM. It has: {', '.join(kinds)}.",
            "Give the Deployment, StatefulSet, Pod or InferenceService that does.",
        )
    return InputError(
        f"{path} has no Kubernetes resource that starts vLLM, and no `servingEngineSpec.modelSpec`.",
        "For any other chart than production-stack, give the output of `helm template`.",
    )
