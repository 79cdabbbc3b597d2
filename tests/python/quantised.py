"""Weights in every format that `linear` reads, and their values in float64."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

FORMATS = ["fp32", "fp16", "bf16", "fp8", "fp4"]
_PLAIN = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _values_of_codes(count, dtype):
    return torch.from_numpy(np.arange(count, dtype=np.uint8).view(dtype).astype(np.float64))


# By ml_dtypes, an outside implementation.
E4M3 = _values_of_codes(256, ml_dtypes.float8_e4m3fn)
E2M1 = _values_of_codes(16, ml_dtypes.float4_e2m1fn)
E8M0 = _values_of_codes(256, ml_dtypes.float8_e8m0fnu)


class Weight(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    block: tuple[int, int] | None = None

    @property
    def options(self):
        return {"scales": self.scales, "block": self.block}

    def of(self, expert):
        return Weight(
            self.codes[expert], None if self.scales is None else self.scales[expert], self.block
        )

    def values(self):
        if self.scales is None:
            return self.codes.double()
        codes = self.codes.view(torch.uint8).long()
        if self.codes.is_floating_point():
            values = E4M3.to(codes.device)[codes]
        else:
            values = E2M1.to(codes.device)[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
        scales = self.scales.double()
        if self.scales.dtype != torch.float32:
            scales = E8M0.to(codes.device)[self.scales.view(torch.uint8).long()]
        rows, columns = (
            torch.arange(size) // each
            for size, each in zip(values.shape[-2:], self.block, strict=True)
        )
        return values * scales[..., rows, :][..., columns]


def make_weight(name, shape, block=None, scale_dtype=torch.float8_e8m0fnu):
    """`shape` ends in N and K. Products with normal values are of order one."""
    *lead, n, k = shape
    if name in _PLAIN:
        return Weight((torch.randn(shape) / math.sqrt(k + 1)).to(_PLAIN[name]))
    if name == "fp8":
        codes, block, size = (
            (torch.randn(shape) * 64).to(torch.float8_e4m3fn),
            block or (128, 128),
            64,
        )
    else:
        codes, block, size = (
            torch.randint(-128, 128, (*lead, n, k // 2), dtype=torch.int8),
            block or (1, 32),
            3,
        )
    counts = (*lead, -(-n // block[0]), -(-k // block[1]))
    scales = (torch.rand(counts) + 0.5) / size / math.sqrt(k + 1)
    if scale_dtype != torch.float32:
        scales = (scales.log2().round() + 127).to(torch.uint8).view(scale_dtype)
    return Weight(codes, scales, block)
