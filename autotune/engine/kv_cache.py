"""The KV cache that requests take on one GPU, laid out as vLLM lays it out."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from autotune.engine.command import ServeCommand
from autotune.engine.layers import Attention, Layers, Recurrent
from autotune.engine.shape import WIDTHS, ModelShape
from autotune.engine.speculation import config_of, drafter_of, drafting_model

_BLOCK = 64
# The kernels of linear attention read a prompt in pieces of this size.
_LINEAR_CHUNK = 64
# In 8 bits a sparse model's latent vector keeps its rotary part in 16, and has scales.
_SPARSE_FP8_EXTRA = 80


@dataclass(frozen=True)
class CacheNeed:
    """What a request takes of a cache whose size is counted as vLLM logs it: in the tokens of full-length requests."""

    token: float = 1
    """For each of its tokens, in the layers that attend to the whole context."""
    window_token: float = 0
    """For each of its last `window` tokens, in the other layers."""
    window: int = 0
    state: float = 0
    alignment: int = 1
    """A prompt that is read over several steps is cut only at multiples of this, where its state can be kept."""

    def of(self, context: float) -> float:
        return self.token * context + self.fixed(context)

    def fixed(self, tokens: float) -> float:
        """The part that soon stops growing."""
        return self.state + self.window_token * min(tokens, self.window)


@dataclass(frozen=True)
class KvCache:
    shape: ModelShape
    command: ServeCommand

    @property
    def token_bytes(self) -> int:
        """Over the layers that attend to the whole context."""
        return int(self._stage(sum(n * self._bytes(layer) for layer, n in self._attention if not layer.window)))

    @property
    def sequence_bytes(self) -> int:
        """What a long sequence holds however long it is: recurrent state and windows."""
        windows = sum(n * self._bytes(layer) * layer.window for layer, n in self._attention if layer.window)
        return int(self._stage(windows + sum(n * self._state(layer) for layer, n in self._recurrent)))

    def least(self, tokens: int) -> int:
        """What one request needs in any version."""
        held = sum(n * self._bytes(layer) * min(tokens, layer.window or tokens) for layer, n in self._attention)
        return int(self._stage(held + sum(n * self._state(layer) for layer, n in self._recurrent)))

    def one_request(self, tokens: int, step_tokens: int) -> int:
        """What vLLM sets aside for a request, and does not start without."""
        block = self._block()
        # A window also keeps what the steps in flight have added.
        in_flight = step_tokens * (1 if self.command.get("async-scheduling") is False else 2)
        uniform = self.command.get("disable-hybrid-kv-cache-manager")
        total = 0.0
        for layer, layers in self._attention:
            held = tokens if uniform or not layer.window else min(tokens, layer.window + in_flight)
            total += self._padded(layers) * self._bytes(layer) * math.ceil(held / block) * block
        for state, layers in self._recurrent:
            copies = 1 if self.command.get("enable-prefix-caching") is False else state.copies
            # It keeps a state for each draft too.
            copies += drafter.depth if (drafter := drafter_of(self.command)) else 0
            total += self._padded(layers) * copies * max(self._state(state), block * self._page_bytes())
        return int(self._stage(total))

    def need(self, context: int, step_tokens: int) -> CacheNeed:
        unit = self.one_request(context, step_tokens) / context / self._stage(1)
        if not unit or self.command.get("disable-hybrid-kv-cache-manager"):
            return CacheNeed()
        sizes = [(layer.window, self._padded(n) * self._bytes(layer) / unit) for layer, n in self._attention]
        page = self._block() * self._page_bytes()
        state = sum(self._padded(n) * max(self._state(layer), page) for layer, n in self._recurrent) / unit
        state *= 1 + (drafter.depth if (drafter := drafter_of(self.command)) else 0)
        token = sum(size for window, size in sizes if not window)
        return CacheNeed(
            token,
            sum(size for window, size in sizes if window),
            max((window or 0 for window, _ in sizes), default=0),
            # A hybrid model's blocks are large, and a request's last one is half empty.
            state + (token * self._block() / 2 if state else 0),
            self._alignment(),
        )

    def block_bytes(self, tokens: int) -> int:
        """Of one of the blocks that `--num-gpu-blocks-override` counts, if a block would hold this many tokens."""
        if self._recurrent and self._attention:
            tokens = max(tokens, self._block())
        layers = sum(n for _, n in self._layers)
        grouped = self._group() > 1 and not self.command.get("disable-hybrid-kv-cache-manager")
        page = max([tokens * self._page_bytes(), *(self._state(layer) for layer, _ in self._recurrent)])
        return int(self._stage(page * (self._group() if grouped else layers)))

    @property
    def state_block_bytes(self) -> int:
        """Of a hybrid model's cache, full CUDA graphs need this much for each of `max-num-seqs`."""
        if not self._recurrent or not self._attention or self.command.get("enforce-eager"):
            return 0
        return int(self._stage(self._group() * self._block() * self._page_bytes()))

    @cached_property
    def _layers(self) -> Layers:
        """An MTP head's layers attend to the whole context, and share the model's cache."""
        layers = Counter(dict(self.shape.layers))
        drafts = str(config_of(self.command).get("method")).endswith("mtp") and not drafting_model(self.command)
        if drafts and (full := [each for each in layers if isinstance(each, Attention) and not each.window]):
            layers[full[-1]] += self.shape.draft_layers
        return tuple(layers.items())

    def _alignment(self) -> int:
        if not self._recurrent:
            return 1
        if self.command.get("enable-prefix-caching") is not False:
            return self._block()
        return _LINEAR_CHUNK if self.command.get("VLLM_BATCH_INVARIANT") else 1

    @property
    def _attention(self) -> list[tuple[Attention, int]]:
        return [(layer, n) for layer, n in self._layers if isinstance(layer, Attention)]

    @property
    def _recurrent(self) -> list[tuple[Recurrent, int]]:
        return [(layer, n) for layer, n in self._layers if isinstance(layer, Recurrent)]

    def _size(self, parallelism: str) -> float:
        return self.command.number(f"{parallelism}-parallel-size") or 1

    def _stage(self, size: float) -> float:
        return size / self._size("pipeline")

    def _width(self) -> float:
        kind = str(self.command.get("kv-cache-dtype") or "auto")
        kind = self.shape.cache_type or kind if kind == "auto" else kind
        if re.match(r"int4|nvfp4|\w+quant_", kind):
            return 0.5
        return 1 if kind.startswith(("fp8", "int8")) else WIDTHS.get(kind, self.shape.width(self.command))

    def _bytes(self, layer: Attention) -> float:
        """For one token."""
        width = layer.width or self._width()
        size = max(1, layer.heads / self._size("tensor")) * layer.values * width + layer.index_bytes
        if width == 1 and any(each.index_bytes for each, _ in self._attention):
            size += _SPARSE_FP8_EXTRA
        return size / (1 if layer.window else self._size("decode-context"))

    def _state(self, layer: Recurrent) -> float:
        return layer.state_bytes / self._size("tensor")

    def _page_bytes(self) -> float:
        return max((self._bytes(layer) for layer, _ in self._attention), default=0)

    def _block(self) -> int:
        """In a hybrid model, a block of tokens grows until it is as large as a state."""
        state = max((self._state(layer) for layer, _ in self._recurrent), default=0)
        return _BLOCK * max(1, math.ceil(state / (_BLOCK * self._page_bytes()))) if self._attention else _BLOCK

    def _group(self) -> int:
        """Layers that hold their tokens for different spans form groups of this size."""
        spans = {layer.window if isinstance(layer, Attention) else 0 for layer, _ in self._layers}
        counts = [n for _, n in self._layers]
        if len(spans) < len(counts):
            return 1
        return max(counts) if max(counts) < 1.5 * min(counts) else min(counts)

    def _padded(self, layers: int) -> int:
        return math.ceil(layers / self._group()) * self._group()
