"""Builds the model on the meta device, so that vLLM sizes its own cache, and sleeps through each step."""

import dataclasses
import functools
import random
import time
from types import SimpleNamespace

import numpy as np
import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.logger import init_logger
from vllm.model_executor.model_loader import utils as loading
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1 import outputs
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from emulated_gpu.answers import WORDS, Answer, likeliest, signs_of
from emulated_gpu.device import DEVICE, GIB
from emulated_gpu.lines import LINES

LINE = LINES[vllm.__version__.rpartition(".")[0]]
logger = init_logger("vllm.emulated_gpu")
WANTS_INDEX = "req_id_to_index" in {field.name for field in dataclasses.fields(outputs.ModelRunnerOutput)}


class Pending(outputs.AsyncModelRunnerOutput):
    """Sleeping here, and not in the step, keeps the overlap of asynchronous scheduling."""

    def __init__(self, output, ready):
        self.output, self.ready = output, ready

    def get_output(self):
        time.sleep(max(0, self.ready - time.monotonic()))
        return self.output

    def get_kv_connector_output(self):
        return None


class EmulatedWorker(WorkerBase):
    def init_device(self):
        parallel = self.parallel_config
        init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        snapshot = SimpleNamespace(total_memory=DEVICE.total, free_memory=DEVICE.free, device_="cuda:0")
        self.requested = request_memory(snapshot, self.cache_config)
        self.answers, self.busy_until, self.chance = {}, 0, random.Random(0)

    def load_model(self, **_):
        logger.info(LINE["loading"].replace("%s", self.model_config.model))
        config = self.vllm_config
        with set_current_vllm_config(config), set_default_torch_dtype(self.model_config.dtype), torch.device("meta"):
            self.model = loading.initialize_model(config)
            weights = [*self.model.parameters(), *self._draft_weights()]
        self.weight_bytes = sum(each.numel() * each.element_size() for each in weights)
        self._hold(self.weight_bytes)
        time.sleep(DEVICE.load_s)
        logger.info(LINE["read"], DEVICE.load_s)
        if hasattr(loading, "log_layer_backends"):
            loading.log_layer_backends(self.model, self.model_config)
        logger.info(LINE["loaded"], round(self.weight_bytes / GIB, 2), DEVICE.load_s)

    def _draft_weights(self):
        spec, layers = self.speculative_config, self.compilation_config.static_forward_context
        if not spec or spec.method != "mtp":
            return []
        own = set(layers)
        head = loading.initialize_model(self.vllm_config, model_config=spec.draft_model_config)
        for name, layer in layers.items():
            layer.is_draft_layer = name not in own
        # The head shares these two with its target.
        return [each for name, each in head.named_parameters() if "embed_tokens" not in name and "lm_head" not in name]

    def _hold(self, size):
        DEVICE.hold(0)
        if size > DEVICE.free:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        DEVICE.hold(size)

    def get_kv_cache_spec(self):
        return attn_utils.get_kv_cache_spec(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        taken = self.weight_bytes + int(DEVICE.reserved_gib * GIB)
        cache = self.cache_config.kv_cache_memory_bytes or self.requested - taken
        logger.info(LINE["cache"], round(cache / GIB, 2))
        self._hold(taken + max(cache, 0))
        return cache

    def initialize_from_config(self, cache):
        """A real worker makes this check when it captures full CUDA graphs."""
        seqs = self.scheduler_config.max_num_seqs
        if cache.has_mamba_layers and not self.model_config.enforce_eager and seqs > cache.num_blocks:
            raise ValueError(f"max_num_seqs ({seqs}) exceeds available Mamba cache blocks ({cache.num_blocks}).")

    def execute_model(self, step):
        for request in step.finished_req_ids:
            self.answers.pop(request, None)
        if not step.total_num_scheduled_tokens:
            return outputs.EMPTY_MODEL_RUNNER_OUTPUT
        computed, scheduled = self._admit(step), step.num_scheduled_tokens
        self.step = step
        self.due = {each for each in scheduled if computed[each] + scheduled[each] >= self.answers[each].prefill}
        decoding = [each for each in scheduled if computed[each] >= self.answers[each].prefill]
        context = sum(computed[each] for each in decoding)
        cost = DEVICE.cost(len(decoding), context, step.total_num_scheduled_tokens, step.num_spec_tokens_to_schedule)
        # Steps queue on the device, as kernels do on a stream.
        self.busy_until = max(self.busy_until, time.monotonic()) + cost
        return None

    def _admit(self, step):
        """Returns the tokens that each request has computed so far."""
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            self.answers[new.req_id] = Answer(new.prompt_token_ids, new.sampling_params, DEVICE.answer_tokens)
            self.answers[new.req_id].resume(len(new.prefill_token_ids or new.prompt_token_ids))
            # A request may say how well a drafter guesses its text, in `vllm_xargs`.
            own = new.sampling_params.extra_args or {}
            self.answers[new.req_id].acceptance = own.get("acceptance", DEVICE.acceptance)
            computed[new.req_id] = new.num_computed_tokens
        # A preempted request comes back as a new one, except to the older runner.
        for request in getattr(cached, "resumed_req_ids", ()):
            self.answers[request].resume(len(cached.all_token_ids[request]))
        return computed

    def sample_tokens(self, grammar):
        requests, masks = list(self.step.num_scheduled_tokens), self._masks(grammar)
        tokens = [self._sample(each, masks.get(each)) if each in self.due else [] for each in requests]
        index = {"req_id_to_index": {each: at for at, each in enumerate(requests)}} if WANTS_INDEX else {}
        logprobs = self._logprobs(requests, tokens)
        output = outputs.ModelRunnerOutput(req_ids=requests, sampled_token_ids=tokens, logprobs=logprobs, **index)
        pending = Pending(output, self.busy_until)
        return pending if self.scheduler_config.async_scheduling else pending.get_output()

    def _drafts(self, request):
        return len(self.step.scheduled_spec_decode_tokens.get(request, ()))

    def _masks(self, grammar):
        """The tokens that each request's grammar allows next. It has a further row for each draft."""
        masks, row = {}, 0
        for request in grammar.structured_output_request_ids if grammar else ():
            masks[request] = grammar.grammar_bitmask[row]
            row += 1 + self._drafts(request)
        return masks

    def _sample(self, request, mask):
        answer = self.answers[request]
        if mask is not None:
            return [answer.next_within(mask, self._signs)]
        tokens = [answer.next()]
        while len(tokens) <= self._drafts(request) and self.chance.random() < answer.acceptance:
            tokens.append(answer.next())
        return tokens

    @functools.cached_property
    def _signs(self):
        return signs_of(self.model_config.tokenizer)

    def _logprobs(self, requests, tokens):
        wanted = [self.answers[each].logprobs for each in requests if self.answers[each].logprobs is not None]
        rows = [likeliest(token, max(wanted)) for each in tokens for token in each] if wanted else []
        if not rows:
            return None
        ids, values = map(np.array, zip(*rows, strict=True))
        starts = np.cumsum([0, *map(len, tokens)]).tolist()
        return outputs.LogprobsLists(
            ids.astype(np.int32), values.astype(np.float32), np.ones(len(rows), np.int32), starts
        )

    def take_draft_token_ids(self):
        requests = list(self.step.num_scheduled_tokens)
        return outputs.DraftTokenIds(requests, [[WORDS[0]] * self.step.num_spec_tokens_to_schedule for _ in requests])

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def update_max_model_len(self, length):
        self.model_config.max_model_len = length

    def add_lora(self, _):
        return True

    def _nothing(self, *_, **__):
        pass

    reset_encoder_cache = reset_mm_cache = get_kv_connector_handshake_metadata = _nothing
