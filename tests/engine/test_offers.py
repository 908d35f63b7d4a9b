"""Which parameters a default study is offered."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from fake_vllm.flags import build_parser
from harness import free_port
from made_up import SITE, made_up_study
from models import QWEN_HYBRID, model_folder
from simulated.parameters import DENSE, HYBRID

from autotune.engine.command import CHECKPOINT, UNSET, ServeCommand
from autotune.engine.copies import suggest_copies
from autotune.engine.endpoint import parse_metrics
from autotune.engine.flags import FlagSpec, parse_help
from autotune.engine.logs import read_facts
from autotune.engine.model import read_model
from autotune.engine.parameters import parameters
from autotune.engine.parse import parse_command
from autotune.engine.speculation import SPECULATION
from autotune.guard.budget import Accountant
from autotune.guard.machine import described_machine
from autotune.study.widening import situation_of
from autotune.units import GIB

FLAGS = parse_help(build_parser(["--moe-backend", "--linear-backend", "--prefill-schedule-interval"]).format_help())
LOG = """Using FLASH_ATTN attention backend out of potential backends: ['FLASH_ATTN', 'FLASHINFER', 'FLEX_ATTENTION'].
Using TRITON Fp8 MoE backend out of potential backends: ['FlashInfer CUTLASS', 'TRITON', 'BATCHED_TRITON', 'MARLIN'].
Selected MarlinFP8ScaledMMLinearKernel for Fp8LinearMethod"""
TABLE = """Backends selected for Qwen3_5MoeForConditionalGeneration (m):
  layer     | count | backend                                      | modules
  attention |    27 | TORCH_SDPA                                   | visual.blocks.[0-26].attn.attn
  attention |    30 | GDN_ATTN                                     | model.layers.[0-38 (30)].linear_attn
  attention |    10 | FLASH_ATTN [kv_cache=fp8]                    | model.layers.[3-39 (10)].self_attn.attn
  linear    |     2 | unquantized [w=bfloat16]                     | model.embed_tokens, lm_head
  linear    |   160 | CutlassFp8BlockLinearKernel                  | model.layers.[0-39].mlp.{up_proj,down_proj}
  moe       |    40 | TritonExperts [w=float8_e4m3fn, a=none]      | model.layers.[0-39].mlp.experts
Backends selected for Qwen3_5MoeMTP (m):
  attention |     1 | FLASHINFER | model.layers.0.self_attn.attn""".replace(
    "\n", "\n(EngineCore pid=7) INFO [utils.py:4] "
)
TABULATED = {"backends": read_facts(TABLE).backends, "shape": replace(DENSE, experts=8)}
KERNELS = {"backends": read_facts(LOG).backends, "shape": replace(DENSE, experts=8)}


def offers(flags="", shape=DENSE, catalogue=FLAGS, **changes):
    spec = made_up_study(baseline=parse_command(f"vllm serve m {flags}")[0], floor=8 * GIB).spec
    site = replace(SITE, flags=catalogue, accountant=Accountant(described_machine("h100"), spec.floor, shape))
    situation = situation_of(spec, site, SimpleNamespace(prefix_sharing=lambda: 0.69), {}, longest_prompt=4000)
    space, left_out = parameters(replace(situation, **changes), wanted=True)
    return space, " ".join(left_out)


@pytest.mark.parametrize(
    ("name", "situation", "expected"),
    [
        ("enforce-eager", {"flags": "--enforce-eager"}, (UNSET,)),
        ("enforce-eager", {"flags": "--enforce-eager", "on_cpu": True}, "no CUDA graphs"),
        ("enable-prefix-caching", {"flags": "--no-enable-prefix-caching"}, (True,)),
        ("enable-prefix-caching", {"flags": "--no-enable-prefix-caching", "prefix_sharing": 0}, "almost nothing"),
        ("async-scheduling", {"flags": "--no-async-scheduling"}, (UNSET,)),
        ("kv-cache-memory-bytes", {"flags": "--kv-cache-memory-bytes 20G"}, (40 * GIB,)),
        ("gpu-memory-utilization", {"flags": "--gpu-memory-utilization 0.5"}, (0.7,)),
        ("tensor-parallel-size", {"flags": "-tp 4"}, (1, 2)),
        ("attention-backend", KERNELS, ("FLASHINFER",)),
        ("moe-backend", KERNELS, ("flashinfer_cutlass", "marlin")),
        ("linear-backend", KERNELS, ("cutlass", "flashinfer_cutlass")),
        ("attention-backend", TABULATED, ("FLASHINFER", "TRITON_ATTN")),
        ("moe-backend", TABULATED, ("flashinfer_cutlass", "marlin")),
        ("linear-backend", TABULATED, ("flashinfer_cutlass", "marlin")),
        ("quantization", {}, "--allow-lossy"),
        ("quantization", {"allow_lossy": True}, ("fp8",)),
        (SPECULATION, {"real_text": False}, "no MTP head"),
        (SPECULATION, {"shape": HYBRID, "sampling_keys": frozenset({"min_p"})}, "min_p"),
    ],
)
def test_a_parameter_is_offered_or_has_a_reason(name, situation, expected):
    space, reasons = offers(**situation)
    assert (name not in space and expected in reasons) if isinstance(expected, str) else space[name] == expected


def depths(**situation):
    configs = [json.loads(each) for each in offers(**situation)[0][SPECULATION] if each != UNSET]
    return [each.get("num_speculative_tokens_per_batch_size") or each["num_speculative_tokens"] for each in configs]


def test_depths_suit_the_head_and_follow_the_load_under_arrivals():
    assert depths(shape=replace(HYBRID, draft_layers=2)) == [1, 2, 4]
    assert depths(shape=HYBRID, even_batch=64)[-1] == [[1, 16, 3], [17, 64, 1], [65, 4096, 0]]
    assert depths(shape=HYBRID, flags="""-sc '{"method":"mtp","num_speculative_tokens":3}'""") == [1, 2, 4, 5, 6]


def test_an_older_engine_gets_no_depth_by_batch_size():
    older = {name: spec for name, spec in FLAGS.items() if name != "prefill-schedule-interval"}
    assert depths(shape=HYBRID, even_batch=64, catalogue=older) == [1, 2, 3, 4, 5]


def test_a_newer_engine_drafts_for_requests_with_min_p_and_logit_bias():
    newer = {"catalogue": FLAGS | {"async-scheduling-depth": FlagSpec()}}
    newer["sampling_keys"] = frozenset({"min_p", "logit_bias"})
    assert (depths(shape=HYBRID, **newer), depths(shape=DENSE, **newer)) == ([1, 2, 3, 4, 5], [3, 6])


def test_the_head_comes_from_the_commands_revision_and_no_other_checkpoints():
    baseline = parse_command("vllm serve m --revision 1234567")[0]
    config = offers("--revision 1234567", HYBRID)[0][SPECULATION][0]
    assert json.loads(config) == {"method": "mtp", "revision": "1234567", "num_speculative_tokens": 1}
    other = baseline.with_settings({SPECULATION: config, CHECKPOINT: "copy"})
    assert "revision" not in other.shell()
    assert other.config(SPECULATION) == {"method": "mtp", "num_speculative_tokens": 1}


@pytest.mark.parametrize(
    ("weights", "layers"), [(["mtp.fc.weight"], 1), (["model.layers.64.eh_proj"], 1), (["lm_head"], 0)]
)
def test_a_head_that_was_stripped_from_the_weights_is_not_offered(tmp_path, weights, layers):
    model_folder(tmp_path, QWEN_HYBRID | {"mtp_num_hidden_layers": 1})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(weights, "a")}))
    assert read_model(ServeCommand(str(tmp_path))).draft_layers == layers


def test_each_checkpoint_and_drafter_has_its_own_budget():
    named = {"small": replace(DENSE, stored_bytes=4 * GIB), "drafter": replace(DENSE, stored_bytes=2 * GIB)}
    accountant, own = Accountant(described_machine("h100"), 0, DENSE, named=named), ServeCommand("m")
    commands = own, own.with_checkpoint("small"), own.with_settings({SPECULATION: '{"model":"drafter"}'})
    assert [accountant.budget(command).needs.weights // GIB for command in commands] == [15, 4, 17]
    plain, _, drafting = (accountant.budget(each.with_settings({"max-model-len": 8192})).needs for each in commands)
    assert drafting.one_request == 2 * plain.one_request


def test_acceptance_is_summed_over_engines_by_position():
    line = 'vllm:spec_decode_num_accepted_tokens_per_pos_total{{engine="{}",position="{}"}} {}\n'
    text = "".join(line.format(*each) for each in [(0, 0, 8), (0, 1, 5), (1, 0, 2), (1, 1, 1)])
    assert parse_metrics(text + 'vllm:spec_decode_num_drafts_total{engine="0"} 20\n').accepted == (10, 6)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        copies = [{"id": "a/m-GGUF"}, {"id": "b/m-4bit", "tags": ["mlx"]}, {"id": "org/m-FP8"}]
        body = json.dumps(copies if "base_model:quantized:org/m" in unquote(self.path) else []).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_quantized_copies_are_suggested_and_no_hub_is_no_error():
    def suggested(port, **env):
        return suggest_copies(
            ServeCommand("org/m", env={"HF_ENDPOINT": f"http://127.0.0.1:{port}", **env}), DENSE, None
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert "faster: org/m-FP8. " in suggested(server.server_port)
        assert suggested(server.server_port, HF_HUB_OFFLINE="1") is None
        server.shutdown()
    assert suggested(free_port()) is None
