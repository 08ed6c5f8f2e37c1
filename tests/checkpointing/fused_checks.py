"""The Triton codec against the portable one.

As a script, it needs Triton but no GPU. With TRITON_INTERPRET=1 it runs the kernels on the CPU, and
without that it compiles them for an H100.
"""

import math
import os

import torch

from gradbridge.adapters._contract import registry
from gradbridge.adapters._saving import codecs


def check_fused_codec(device, dtype):
    from gradbridge.adapters._torch.checkpointing.triton_int8 import INT8

    largest = torch.finfo(dtype).max
    special = torch.tensor([math.inf, -math.inf, math.nan, largest, -largest, *[0] * 64])
    ordinary = torch.randn(10_000) * torch.logspace(-3, 3, 10_000)
    flat = torch.cat([special, ordinary]).to(device, dtype)
    adapter = registry.owner_of(flat)
    (codes, scales), expected = INT8.encode(adapter, flat), codecs.INT8.encode(adapter, flat)
    assert torch.equal(scales, expected[1])
    assert (codes.int() - expected[0][: len(flat)].int()).abs().le(1).all()  # ties may differ
    found = INT8.decode(adapter, len(flat), dtype, codes, scales)
    torch.testing.assert_close(found[:69], flat[:69], rtol=0, atol=0, equal_nan=True)
    steps = scales.float().repeat_interleave(codecs.GROUP)[: len(flat)]
    bound = steps * (0.5 / codecs.LEVELS + 2 * torch.finfo(dtype).eps)
    assert ((found.float() - flat.float()).abs() <= bound)[69:].all()


def compile_for_an_h100(dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    from gradbridge.adapters._torch.checkpointing import triton_int8

    name = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}[dtype]
    constants = {"LARGEST": torch.finfo(dtype).max, "ROWS": 128}
    signature = {"flat": name, "codes": "*i8", "scales": name, "size": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    for kernel in triton_int8.quantize_kernel, triton_int8.dequantize_kernel:
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


if __name__ == "__main__":
    for each in torch.float16, torch.bfloat16, torch.float32:
        if os.environ.get("TRITON_INTERPRET"):
            check_fused_codec("cpu", each)
        else:
            compile_for_an_h100(each)
        print(each, "passed")
