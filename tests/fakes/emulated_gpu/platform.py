"""What vLLM asks of a kind of device. The name and the memory choose its default batch limits."""

from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from emulated_gpu.device import DEVICE


class EmulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def get_device_name(cls, device_id=0):
        return DEVICE.name

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return DEVICE.total

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*DEVICE.capability)

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *_, **__):
        # Triton's back ends import without CUDA.
        if attn_selector_config.use_sparse:
            return "emulated_gpu.sparse.SparseBackend"
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "emulated_gpu.worker.EmulatedWorker"
        # As on CUDA, an image that attends to itself must fit one step.
        if vllm_config.model_config and vllm_config.model_config.is_mm_prefix_lm:
            vllm_config.scheduler_config.disable_chunked_mm_input = True
