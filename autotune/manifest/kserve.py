"""Reads KServe's InferenceService and LLMInferenceService."""

import re
from collections.abc import Iterator
from dataclasses import replace

from autotune.engine.shell import split_words
from autotune.manifest import pods
from autotune.manifest.document import Node
from autotune.manifest.service import Mount, Service

_MORE_FLAGS = "VLLM_ADDITIONAL_ARGS"
_STORAGE = "/mnt/models"
# KServe's own server takes these beside vLLM's flags.
_RENAMED = {"--model_name": "--served-model-name", "--model_id": "--model", "--model_revision": "--revision"}
_ITS_OWN = ("--backend", "--task", "--http_port", "--grpc_port", "--model_dir")


def services(resource: Node, others: list[Node]) -> Iterator[Service]:
    kind, name, spec = resource["kind"].text, resource["metadata name"].text, resource["spec"]
    if kind == "LLMInferenceService":
        yield _llm_service(name, spec)
    elif kind == "InferenceService":
        predictor = spec["predictor"]
        found = [
            pods.of_container(name, each, predictor) for each in predictor["containers"].items if pods.runs_vllm(each)
        ]
        if re.search(
            "huggingface|vllm", predictor["model modelFormat name"].text + predictor["model runtime"].text, re.I
        ):
            found = [_on_runtime(name, predictor, others)]
        for each in found[:1]:
            yield replace(each, replicas=predictor["minReplicas"], most_replicas=predictor["maxReplicas"])


def _on_runtime(name: str, predictor: Node, others: list[Node]) -> Service:
    model = predictor["model"]
    own, wanted = pods.of_container(name, model, predictor), model["runtime"].text
    runtimes = (
        each for each in others if "ServingRuntime" in each["kind"].text and each["metadata name"].text == wanted
    )
    base = next(
        (
            pods.of_container(name, each, runtime["spec"])
            for runtime in runtimes
            for each in runtime["spec containers"].items
        ),
        None,
    )
    if not base:
        warning = f"The runtime's own image and flags are not in the file. To use them, add the ServingRuntime {wanted}"
        own = replace(own, warnings=[f"{warning.rstrip()} to it."])
    else:
        own = replace(
            own,
            image=own.image or base.image,
            entrypoint=own.entrypoint or base.entrypoint,
            arguments=[*(each.replace("{{.Name}}", name) for each in base.arguments), *own.arguments],
            fixed_env={each["name"].text: each["value"].text for each in base.env.items if each["value"]},
            gpus=own.gpus or base.gpus,
            mounts=base.mounts + own.mounts,
        )
    return _serving(own, model["storageUri"], name, _for_vllm(own.arguments))


def _llm_service(name: str, spec: Node) -> Service:
    pod = spec["template"]
    main = next((each for each in pod["containers"].items if each["name"].text == "main"), None)
    own = replace(
        pods.of_container(name, main or pod["main"], pod),
        replicas=spec["replicas"],
        is_autoscaled=bool(spec["scaling"]),
    )
    own = replace(own, probes=None, default_probe={"periodSeconds": 10, "failureThreshold": 60})
    more = [each["value"] for each in own.env.items if each["name"].text == _MORE_FLAGS and each["value"]]
    if own.entrypoint:
        return replace(own, mounts=[*own.mounts, Mount("model", _STORAGE, "model")])
    flags = [f"--tensor-parallel-size={size}" for size in [spec["parallelism tensor"].text] if size]
    flags += [word for each in more for word in split_words(each.text, {})]
    places = [*more, *[each for each in own.flag_places if each or not more]] if main else []
    unread = [key for key in ("prefill", "worker", "baseRefs") if spec[key]]
    own = replace(
        own, flag_places=places, warnings=[f"`{key}` is not read, so trials run without it." for key in unread]
    )
    return _serving(own, spec["model uri"], spec["model name"].text or name, [*flags, *own.arguments])


def _serving(service: Service, uri: Node, served_name: str, flags: list[str]) -> Service:
    """KServe downloads the model to a folder. One from the Hub goes by its name here."""
    model, _, revision = uri.text.removeprefix("hf://").partition(":")
    if not uri.text.startswith("hf://"):
        mounts = [*service.mounts, Mount("model", _STORAGE, "model's storage")]
        service, model, revision = replace(service, mounts=mounts), _STORAGE, ""
    flags = [re.sub(rf"^(--model=)?{_STORAGE}/?$", lambda match: (match[1] or "") + model, each) for each in flags]
    names_model = any(each.partition("=")[0] == "--model" or each == model for each in flags)
    given = {"--model": "" if names_model else model, "--revision": revision, "--served-model-name": served_name}
    flags = [
        *flags,
        *(
            f"{flag}={value}"
            for flag, value in given.items()
            if value and not any(each.replace("_", "-").startswith(flag) for each in flags)
        ),
    ]
    return replace(service, entrypoint=service.entrypoint or ["vllm", "serve"], arguments=flags, model_place=uri)


def _for_vllm(arguments: list[str]) -> list[str]:
    kept, is_dropped = [], False
    for word in arguments:
        name, assigns, value = word.partition("=")
        is_dropped = name in _ITS_OWN if word.startswith("--") else is_dropped
        kept += [_RENAMED.get(name, name) + assigns + value] * (not is_dropped)
    return kept
