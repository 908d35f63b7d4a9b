"""Everything that autotune knows about vLLM, which it only ever meets as a subprocess."""
