"""The int8 codec of `_saving/codecs.py`, as two Triton kernels that each make one pass on a GPU."""

import torch
import triton
import triton.language as tl

from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._saving import codecs

_ROWS = 128  # groups for each program
GROUP, LEVELS, EXTREME, INFINITE, NAN = map(
    tl.constexpr, (codecs.GROUP, codecs.LEVELS, codecs.EXTREME, codecs.INFINITE, codecs.NAN)
)


@triton.jit
def quantize_kernel(flat, codes, scales, size, LARGEST: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(flat + at, mask=at < size, other=0.0).to(tl.float32)
    ordinary = tl.abs(values) < LARGEST
    magnitude = tl.where(ordinary, tl.abs(values), 0.0)
    scale = tl.max(magnitude, axis=1)
    code = magnitude / tl.where(scale > 0, scale, 1.0)[:, None] * LEVELS + 0.5
    code = tl.where(ordinary, code.to(tl.int32), EXTREME)
    code = tl.where(tl.abs(values) > LARGEST, INFINITE, code)
    code = tl.where(values != values, NAN, tl.where(values < 0, -code, code))
    tl.store(codes + at, code.to(tl.int8), mask=at < size)
    tl.store(scales + rows, scale.to(scales.dtype.element_ty), mask=rows * GROUP < size)


@triton.jit
def dequantize_kernel(flat, codes, scales, size, LARGEST: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    code = tl.load(codes + at, mask=at < size, other=0).to(tl.float32)
    scale = tl.load(scales + rows, mask=rows * GROUP < size, other=0.0).to(tl.float32)
    values = code * (1.0 / LEVELS) * scale[:, None]
    values = tl.where(tl.abs(code) == EXTREME, tl.where(code < 0, -LARGEST, LARGEST), values)
    values = tl.where(tl.abs(code) == INFINITE, code * float("inf"), values)
    values = tl.where(code == NAN, float("nan"), values)
    tl.store(flat + at, values.to(flat.dtype.element_ty), mask=at < size)


def _launch(kernel: triton.JITFunction, flat: torch.Tensor, *parts: torch.Tensor) -> None:
    grid = (triton.cdiv(len(flat), _ROWS * codecs.GROUP),)
    with torch.cuda.device_of(flat):  # Triton launches on the current GPU's current stream
        largest = torch.finfo(flat.dtype).max
        kernel[grid](flat, *parts, len(flat), largest, _ROWS, enable_fp_fusion=False)


def _quantize(adapter: Adapter, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes = torch.empty_like(flat, dtype=torch.int8)
    scales = flat.new_empty(triton.cdiv(len(flat), codecs.GROUP))
    _launch(quantize_kernel, flat, codes, scales)
    return codes, scales


def _dequantize(
    adapter: Adapter, size: int, dtype: torch.dtype, codes: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    flat = scales.new_empty(size)
    _launch(dequantize_kernel, flat, codes, scales)
    return flat


INT8 = codecs.Codec(_quantize, _dequantize)
