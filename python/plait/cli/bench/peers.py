"""The operators in plain PyTorch: what Plait is timed beside. In float64 they are a reference."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from plait._variant import Variant

DEEPSEEK_V4 = Variant()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)


def sinkhorn(logits: Tensor, variant: Variant = DEEPSEEK_V4) -> Tensor:
    comb = (logits.mT if variant.comb == "sinkhorn_transposed" else logits).softmax(-1)
    comb = comb + variant.eps
    comb = comb / (comb.sum(-2, keepdim=True) + variant.eps)
    for _ in range(variant.iterations - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + variant.eps)
        comb = comb / (comb.sum(-2, keepdim=True) + variant.eps)
    return comb


def _projection(x: Tensor, fn: Tensor, variant: Variant) -> Tensor:
    flat = _wide(x).flatten(-2)
    return (flat @ _wide(fn).T) * _inverse_rms(flat, variant.rms_eps)


def mhc_weights(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, variant: Variant = DEEPSEEK_V4
) -> tuple[Tensor, Tensor, Tensor | None]:
    n = x.shape[-2]
    m = _projection(x, fn, variant)
    pre = torch.sigmoid(m[..., :n] * scale[0] + base[:n]) + variant.eps
    gate = torch.sigmoid(m[..., n : 2 * n] * scale[1] + base[n : 2 * n])
    post = variant.post_gain * gate + variant.post_eps
    if variant.comb == "identity":
        return pre, post, None
    logits = m[..., 2 * n :] * scale[2] + base[2 * n :]
    return pre, post, sinkhorn(logits.unflatten(-1, (n, n)), variant)


def mhc_mix(x: Tensor, pre: Tensor) -> Tensor:
    return (pre.unsqueeze(-1) * x).sum(-2).to(x.dtype)


def normalise(u: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return u if weight is None else (_wide(u) * _inverse_rms(_wide(u), eps) * weight).to(u.dtype)


def mhc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    variant: Variant = DEEPSEEK_V4,
    norm_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    pre, post, comb = mhc_weights(x, fn, scale, base, variant)
    return normalise(mhc_mix(x, pre), norm_weight, variant.rms_eps), post, comb


def mhc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    # As a sum of products, which torch.compile fuses into one loop; a matmul is slower there.
    kept = x if comb is None else (comb.unsqueeze(-1) * x.unsqueeze(-2)).sum(-3)
    return (post.unsqueeze(-1) * y.unsqueeze(-2) + kept).to(x.dtype)


def mhc_post_pre(
    y: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    variant: Variant = DEEPSEEK_V4,
    norm_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    streams = mhc_post(y, x, post, comb)
    return streams, *mhc_pre(streams, fn, scale, base, variant, norm_weight)


def mhc_head(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, variant: Variant = DEEPSEEK_V4
) -> Tensor:
    if variant.head == "mean":
        return x.mean(-2)
    return mhc_mix(x, torch.sigmoid(_projection(x, fn, variant) * scale + base) + variant.eps)


def static_forms(operator: str, data: Tensor, h: Tensor) -> dict[str, Callable[[], Tensor]]:
    """The ways in which one would write a static operator. h takes the data's type."""
    n = h.shape[0]
    h = h.to(data.dtype)
    if operator == "post":
        y = data.flatten(1)
        return {
            "einsum": lambda: torch.einsum("bd,n->bnd", y, h),
            "broadcast": lambda: y.unsqueeze(1) * h.unsqueeze(1),
        }
    x = data.view(data.shape[0] // n, n, -1)
    if operator == "pre":
        return {
            "einsum": lambda: torch.einsum("bnd,n->bd", x, h),
            "broadcast": lambda: (x * h.unsqueeze(1)).sum(1),
            "matmul": lambda: h.unsqueeze(0) @ x,
        }
    return {"einsum": lambda: torch.einsum("brd,rt->btd", x, h), "matmul": lambda: h.T @ x}
