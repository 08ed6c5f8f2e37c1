"""The array API's Fourier transforms, for Tensors."""

# ruff: noqa: I001 (these would give each name a line of its own)

from gradbridge.autodiff._ops.creation import fftfreq, rfftfreq
from gradbridge.autodiff._ops.fourier import (
    fft, fftn, fftshift, hfft, ifft, ifftn, ifftshift, ihfft, irfft, irfftn, rfft, rfftn,
)  # fmt: skip

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfftn", "rfft", "rfftfreq", "rfftn",
]  # fmt: skip
