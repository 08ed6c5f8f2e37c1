"""The choice between the int8 codec that any library can run, and Triton's kernels for CUDA."""

import functools
import importlib.util

import torch

from gradbridge.adapters._saving import codecs


def int8_codec(tensor: torch.Tensor) -> codecs.Codec:
    """The fastest int8 codec for the tensor. Triton's kernels lack float64."""
    return _fused() if tensor.is_cuda and tensor.dtype is not torch.float64 else codecs.INT8


@functools.cache
def _fused() -> codecs.Codec:
    if importlib.util.find_spec("triton") is None:  # torch brings it on Linux, but not on Windows
        return codecs.INT8
    from gradbridge.adapters._torch.checkpointing import triton_int8

    return triton_int8.INT8
