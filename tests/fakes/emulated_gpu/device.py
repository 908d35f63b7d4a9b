"""The emulated GPU, as the engine and NVML both see it. `EMULATED_GPU` is JSON with any of its fields."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30


@dataclass(frozen=True)
class Device:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple[int, int] = (9, 0)
    memory_gib: float = 79.2
    desktop_gib: float = 0
    """What other programs hold."""
    reserved_gib: float = 3
    """Stands for activations, CUDA graphs and the context."""
    ledger: str | None = None
    """A folder in which each engine notes the memory that it holds."""

    # The fields of `simulated.engine.Engine` of the same names.
    step_s: float = 0.007
    token_s: float = 3e-5
    decode_s: float = 0
    context_s: float = 4e-8

    load_s: float = 0
    """To read the weights."""
    draft_s: float = 7e-4
    acceptance: float = 0.7
    answer_tokens: int = 40
    """The median of an answer that ends by itself."""

    @property
    def total(self):
        return int(self.memory_gib * GIB)

    @property
    def free(self):
        return self.total - int(self.desktop_gib * GIB) - sum(self.holders().values())

    def holders(self):
        """Bytes by process. One that has died holds none."""
        notes = Path(self.ledger).iterdir() if self.ledger else ()
        return {
            int(note.name): int(note.read_text() or 0) for note in notes if Path("/proc", note.name, "exe").exists()
        }

    def hold(self, size):
        if self.ledger:
            Path(self.ledger, str(os.getpid())).write_text(str(size))

    def cost(self, decodes, context, tokens, drafts):
        return (
            self.step_s
            + self.token_s * tokens
            + self.decode_s * decodes
            + self.context_s * context
            + self.draft_s * drafts
        )


DEVICE = Device(**json.loads(os.environ.get("EMULATED_GPU") or "{}"))
