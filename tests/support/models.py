"""Model folders that hold a config and the size of the weights, but no weights."""

import json

from autotune.units import GIB

QWEN_HYBRID = {
    "model_type": "qwen3_5",
    "text_config": {
        "dtype": "bfloat16",
        "num_hidden_layers": 64,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 16,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 262144,
        "vocab_size": 248320,
    },
}
QWEN_MOE = {
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "vocab_size": 151936,
}
HYBRID_BYTES, MOE_BYTES = int(50.1 * GIB), int(56.88 * GIB)
# The flags of a command that froze a DGX Spark.
INCIDENT = (
    "--served-model-name qwen3.5 --host 0.0.0.0 --port 8000 --gpu-memory-utilization 0.90 "
    "--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0 --max-model-len 32768 --async-scheduling"
)


def model_folder(folder, config, size=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if size:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": size}}))
    return str(folder)


def _dimensions(layers, hidden, heads, kv_heads, head, context, **more):
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = dict(zip(names, (layers, hidden, heads, kv_heads, head), strict=True))
    return sizes | {"max_position_embeddings": context} | more


DENSE = _dimensions(36, 4096, 32, 8, 128, 40960, intermediate_size=12288, vocab_size=151936)
GEMMA_3 = _dimensions(62, 5376, 32, 16, 128, 131072, model_type="gemma3_text", sliding_window=1024)
GEMMA_4 = _dimensions(60, 5376, 32, 16, 256, 262144, global_head_dim=512, num_global_key_value_heads=4) | {
    "sliding_window": 1024,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
}
GPT_OSS = _dimensions(36, 2880, 64, 8, 64, 131072, num_local_experts=128, intermediate_size=2880, vocab_size=201088) | {
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "quantization_config": {"quant_method": "mxfp4"},
}
_FP8_EXPERTS = {"n_routed_experts": 256, "quantization_config": {"quant_method": "fp8"}}
LATENT = _dimensions(78, 6144, 64, 64, 64, 1048576, kv_lora_rank=512, qk_rope_head_dim=64, **_FP8_EXPERTS)
COMPRESSED = _dimensions(43, 4096, 64, 1, 512, 1048576, sliding_window=128, **_FP8_EXPERTS) | {
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]
}
