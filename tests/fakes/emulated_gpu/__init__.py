"""A vLLM plugin that stands in for a GPU, so that the makers' own wheels run without one. Its speeds are made up.

Everything above the worker is vLLM's: the command line, validation, the API server, the scheduler and the cache.
"""


def register():
    return "emulated_gpu.platform.EmulatedPlatform"
