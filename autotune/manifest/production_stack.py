"""Reads the Helm values of vLLM's production-stack, as its chart would render them."""

from collections.abc import Iterator

from autotune.manifest.document import Node
from autotune.manifest.pods import gpus_of, mounts_of, words
from autotune.manifest.service import Mount, Service

PREFIX_CACHING = "enable-prefix-caching"
_SWITCHES = {"enable-chunked-prefill": "enableChunkedPrefill", PREFIX_CACHING: "enablePrefixCaching"}
_VALUES = {
    "max-model-len": "maxModelLen",
    "dtype": "dtype",
    "tensor-parallel-size": "tensorParallelSize",
    "max-num-seqs": "maxNumSeqs",
    "gpu-memory-utilization": "gpuMemoryUtilization",
    "max-loras": "maxLoras",
    "runner": "runner",
    "convert": "convert",
}
_PROBE = {"initialDelaySeconds": 15, "periodSeconds": 10, "failureThreshold": 60}


def services(values: Node, others: list[Node]) -> Iterator[Service]:
    engine = values["servingEngineSpec"]
    for model in engine["modelSpec"].items:
        config, repository = model["vllmConfig"], model["repository"].text
        program = "/opt/venv/bin/vllm" if repository == "lmcache/vllm-openai" else "vllm"
        secrets = {"HF_TOKEN": model["hf_token"], "VLLM_API_KEY": engine["vllmApiKey"]}
        unread = [key for key in ("raySpec", "envFromSecret") if model[key]]
        unread += ["lmcacheConfig"] * model["lmcacheConfig enabled"].is_true
        mounts = mounts_of(model["extraVolumeMounts"], model["extraVolumes"])
        mounts += [Mount("storage", "/data", "pvcStorage")] * bool(model["pvcStorage"])
        mounts += [Mount("templates", "/templates", "chatTemplate")] * bool(model["chatTemplate"])
        yield Service(
            name=model["name"].text,
            image=repository and f"{repository}:{model['tag'].text or 'latest'}",
            entrypoint=[program, "serve"],
            arguments=[model["modelURL"].text, *_flags(model), *words(config["extraArgs"])],
            env=model["env"],
            fixed_env={name: each.text for name, each in engine["configs"].entries.items()}
            | ({"HF_HOME": "/data"} if model["pvcStorage"] else {}),
            secrets={name: each["secretName"].text or "of the release" for name, each in secrets.items() if each},
            written_secrets=[each.text for each in secrets.values() if each.text],
            gpus=gpus_of(model["resources"]) or model["requestGPU"].number(),
            memory=model["resources limits memory"].text or model["limitMemory"].text,
            mounts=mounts,
            warnings=[
                f"`{key}` is not read, so trials run without it. `helm template` gives a file with it."
                for key in unread
            ],
            flag_places=[config["extraArgs"]],
            flag_keys={
                flag: config[key]
                for flag, key in (_SWITCHES | _VALUES).items()
                if config[key] or flag == PREFIX_CACHING
            },
            model_place=model["modelURL"],
            replicas=model["replicaCount"],
            is_autoscaled=model["keda enabled"].is_true,
            probes=engine,
            default_probe=_PROBE,
        )


def _flags(model: Node) -> Iterator[str]:
    config = model["vllmConfig"]
    if model["enableLoRA"].is_true:
        yield "--enable-lora"
    if model["enableTool"].is_true:
        yield "--enable-auto-tool-choice"
    if parser := model["toolCallParser"].text:
        yield from ("--tool-call-parser", parser)
    if template := model["chatTemplate"].text:
        yield from ("--chat-template", f"/templates/{template}")
    for flag, key in _SWITCHES.items():
        # The chart turns prefix caching off for any `vllmConfig` that does not turn it on.
        if config[key] or (config and flag == PREFIX_CACHING):
            yield f"--{flag}" if config[key].is_true else f"--no-{flag}"
    for flag, key in _VALUES.items():
        if config[key]:
            yield from (f"--{flag}", config[key].text)
