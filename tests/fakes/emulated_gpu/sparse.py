"""A back end for sparse attention that imports without CUDA, under the name by which an H100's cache is laid out."""

from vllm.v1.attention.backends.mla.xpu_mla_sparse import XPUMLASparseBackend


class SparseBackend(XPUMLASparseBackend):
    @staticmethod
    def get_name():
        return "FLASHMLA_SPARSE"
