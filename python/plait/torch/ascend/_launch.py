"""Lays checked arguments out for the kernels, and chooses tiles that fit the on-chip buffer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait._variant import Fields, variant_of
from plait.torch._operators.routes import DTYPES
from plait.torch.ascend import _kernels

# The values in a vector kernel's tile. A 910B2 has 192 KiB for them, their temporaries, and a
# second set that loads meanwhile.
_TILE = 4096
_MATMUL_TILE, _MATMUL_STEP = 64, 64


def _power_of_two(count: int, most: int, least: int = 1) -> int:
    return max(min(1 << (count - 1).bit_length(), most), least)


@dataclass(frozen=True)
class Launchers:
    """A method for each operator, which takes its schema's arguments. `blocks` changes no bit."""

    blocks: int

    def launch(self, kernel: Any, tasks: int, *arguments: Any, **constants: Any) -> None:
        if tasks >= 2**31 - self.blocks:
            raise ValueError(f"the call has {tasks} tiles; the Ascend kernels take under 2**31")
        if tasks > 0:
            kernel[(min(tasks, self.blocks),)](*arguments, **constants)

    def _blend(
        self, shape: tuple[int, int, int], dtype: torch.dtype, x: Any, comb: Any, y: Any, post: Any
    ) -> Tensor:
        """`shape` is the result's. comb and post have a first axis of tokens, or of 1 for all."""
        tokens, targets, width = shape
        out = torch.empty(shape, dtype=dtype, device=(y if x is None else x).device)
        group = _power_of_two(targets, 8)
        tile = _power_of_two(width, _TILE // group, 16)
        strides = (0 if each is None or len(each) < 2 else each[0].numel() for each in (comb, post))
        # An absent operand is never read, but Triton wants a pointer in its place.
        operands = [
            out if each is None else each.to(wanted or each.dtype).contiguous()
            for each, wanted in ((x, None), (comb, torch.float32), (y, None), (post, torch.float32))
        ]
        self.launch(
            _kernels.blend,
            tokens * math.ceil(targets / group) * math.ceil(width / tile),
            *(*operands, out, tokens, 0 if comb is None else comb.shape[1], targets, width),
            *strides,
            X_TERM="none" if x is None else "identity" if comb is None else "comb",
            HAS_Y=y is not None,
            GROUP=group,
            TILE=tile,
        )
        return out

    def static_pre(self, x: Tensor, h: Tensor) -> Tensor:
        shape = (len(x) // len(h), 1, math.prod(x.shape[1:]))
        out = self._blend(shape, x.dtype, x, h[None, :, None], None, None)
        return out.view(shape[0], *x.shape[1:])

    def static_post(self, y: Tensor, h: Tensor) -> Tensor:
        shape = (len(y), len(h), math.prod(y.shape[1:]))
        out = self._blend(shape, y.dtype, None, None, y, h[None])
        return out.view(len(y) * len(h), *y.shape[1:])

    def static_res(self, x: Tensor, h: Tensor) -> Tensor:
        shape = (len(x) // len(h), len(h), math.prod(x.shape[1:]))
        return self._blend(shape, x.dtype, x, h[None], None, None).view(x.shape)

    def mhc_mix(self, x: Tensor, pre: Tensor) -> Tensor:
        *lead, n, width = x.shape
        tokens = math.prod(lead)
        out = self._blend((tokens, 1, width), x.dtype, x, pre.reshape(tokens, n, 1), None, None)
        return out.view(*lead, width)

    def mhc_post(self, y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
        *lead, n, width = x.shape
        tokens = math.prod(lead)
        matrices = None if comb is None else comb.reshape(tokens, n, n)
        out = self._blend((tokens, n, width), x.dtype, x, matrices, y, post.reshape(tokens, n))
        return out.view(x.shape)

    def _product(self, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The slices follow from K and N alone, so a row's bits do not depend on the batch."""
        (m, k), n = a.shape, b.shape[1]
        chunks = math.ceil(k / 512)
        depth = 512 * max(math.ceil(chunks / 32) if n <= 256 else chunks, 1)
        slices = math.ceil(k / depth)
        sums = a.new_empty((max(slices, 1), m, n), dtype=torch.float32)
        transpose_a, transpose_b = (
            not each.is_contiguous() and each.T.is_contiguous() for each in (a, b)
        )
        self.launch(
            _kernels.multiply_slices,
            slices * math.ceil(m / _MATMUL_TILE) * math.ceil(n / _MATMUL_TILE),
            a if transpose_a else a.contiguous(),
            b if transpose_b else b.contiguous(),
            *(sums, m, n, k, depth),
            TRANSPOSE_A=transpose_a,
            TRANSPOSE_B=transpose_b,
            WIDENS_A=a.dtype != b.dtype,
            TILE=_MATMUL_TILE,
            STEP=_MATMUL_STEP,
        )
        out, tile = a.new_empty((m, n), dtype=dtype), _power_of_two(n, _TILE, 16)
        self.launch(
            _kernels.add_slices,
            m * math.ceil(n / tile),
            *(sums, sums if bias is None else bias.float().contiguous(), out, slices, m, n),
            HAS_BIAS=bias is not None,
            TILE=tile,
        )
        return out

    def matmul(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: int, split_k: int
    ) -> Tensor | None:
        """None for a batch of b, which has no kernel."""
        if b.dim() > 2:
            return None
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        out = self._product(rows, b, bias, DTYPES[out_dtype] or a.dtype)
        return out.view(*a.shape[:-1], b.shape[1])

    def mhc_weights(
        self, x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, fields: Fields
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        *lead, n, width = x.shape
        variant, flat = variant_of(fields), x.reshape(math.prod(lead), n * width).contiguous()
        pre, post, comb = (
            x.new_empty((*lead, *sizes), dtype=torch.float32) for sizes in ([n], [n], [n, n])
        )
        outer_eps = variant.rms_eps * variant.rms_eps_is_outside
        self.launch(
            _kernels.gates,
            len(flat),
            *(flat, self._product(flat, fn.float().T, None, torch.float32)),
            *(scale.float().contiguous(), base.float().contiguous(), pre, post, comb),
            *(len(flat), n * width, len(fn), variant.iterations, variant.eps, variant.pre_eps),
            *(variant.rms_eps - outer_eps, outer_eps, variant.post_gain, variant.post_eps),
            variant.comb_limit or torch.finfo(torch.float32).max,
            N=n,
            PADDED=_power_of_two(n, 16, 8),
            COMB=variant.comb,
            HAS_EPS=variant.eps > 0,
            TILE=_TILE,
        )
        return pre, post, None if variant.comb == "identity" else comb
