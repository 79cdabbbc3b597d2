"""Each operator's definition in plain PyTorch.

It runs wherever there is no kernel, it is what the benchmarks time Plait beside, and in float64 it
is the tests' reference. Like the kernels, it computes in at least fp32 and rounds once.
"""

from typing import Any

import torch
from torch import Tensor

from plait._variant import Variant

DEEPSEEK_V4 = Variant()


def wide(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    is_double = (tensor if like is None else like).dtype == torch.float64
    return tensor.to(torch.float64 if is_double else torch.float32)


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    """0 for a token of zeros, and NaN where the squares overflow."""
    mean = values.square().mean(-1, keepdim=True) + eps
    is_zero = mean < torch.finfo(mean.dtype).tiny
    factor = mean.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)
    return factor.masked_fill(mean.isinf(), torch.nan)


def _by_item(x: Tensor, h: Tensor) -> Tensor:
    """[B*N, ...] as [B, N, the rest]."""
    return torch.unflatten(wide(x), 0, (-1, h.shape[0])).unsqueeze(-1).flatten(2)


def static_pre(x: Tensor, h: Tensor) -> Tensor:
    out = wide(h, x) @ _by_item(x, h)
    return out.reshape(out.shape[0], *x.shape[1:]).to(x.dtype)


def static_post(y: Tensor, h: Tensor) -> Tensor:
    weights = wide(h, y).reshape(h.shape[0], *[1] * (y.dim() - 1))
    return (weights * y.unsqueeze(1)).flatten(0, 1).to(y.dtype)


def static_res(x: Tensor, h: Tensor) -> Tensor:
    return (wide(h, x).T @ _by_item(x, h)).reshape(x.shape).to(x.dtype)


def sinkhorn(logits: Tensor, variant: Variant = DEEPSEEK_V4) -> Tensor:
    logits = wide(logits.mT if variant.comb == "sinkhorn_transposed" else logits)
    if variant.comb_limit:
        logits = logits.clamp(-variant.comb_limit, variant.comb_limit)
    if variant.eps == 0:  # in logarithms, or a whole column could underflow
        comb = logits.log_softmax(-1).softmax(-2)
    else:
        comb = logits.softmax(-1) + variant.eps
        comb = comb / (comb.sum(-2, keepdim=True) + variant.eps)
    for _ in range(0 if logits.is_meta else variant.iterations - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + variant.eps)
        comb = comb / (comb.sum(-2, keepdim=True) + variant.eps)
    return comb.mT.contiguous() if variant.comb == "sinkhorn_by_target" else comb


def _projection(x: Tensor, fn: Tensor, variant: Variant) -> Tensor:
    flat = wide(x).flatten(-2)
    if not variant.rms_eps_is_outside:
        return (flat @ wide(fn, x).T) * _inverse_rms(flat, variant.rms_eps)
    # The norm's gradient at 0 is 0, where a square root's is not finite.
    rms = torch.linalg.vector_norm(flat, dim=-1, keepdim=True) / flat.shape[-1] ** 0.5
    divisor = rms + variant.rms_eps
    is_zero = divisor < torch.finfo(flat.dtype).tiny
    factor: Tensor = divisor.masked_fill(is_zero, 1).reciprocal().masked_fill(is_zero, 0)
    return (flat @ wide(fn, x).T) * factor.masked_fill(divisor.isinf(), torch.nan)


def mhc_weights(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, variant: Variant = DEEPSEEK_V4
) -> tuple[Tensor, Tensor, Tensor | None]:
    n = x.shape[-2]
    m, scale, base = _projection(x, fn, variant), wide(scale, x), wide(base, x)
    pre = torch.sigmoid(m[..., :n] * scale[0] + base[:n]) + variant.pre_eps
    gate = torch.sigmoid(m[..., n : 2 * n] * scale[1] + base[n : 2 * n])
    post = variant.post_gain * gate + variant.post_eps
    if variant.comb == "identity":
        return pre, post, None
    logits = m[..., 2 * n :] * scale[2] + base[2 * n :]
    return pre, post, sinkhorn(logits.unflatten(-1, (n, n)), variant)


def mhc_mix(x: Tensor, pre: Tensor) -> Tensor:
    return (wide(pre, x).unsqueeze(-1) * x).sum(-2).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    scaled = wide(x) * _inverse_rms(wide(x), eps)
    return (scaled if weight is None else scaled * weight).to(x.dtype)


def _normalise(u: Tensor, variant: Variant, weight: Tensor | None, eps: float | None) -> Tensor:
    return u if weight is None else rms_norm(u, weight, variant.rms_eps if eps is None else eps)


def mhc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    variant: Variant = DEEPSEEK_V4,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    pre, post, comb = mhc_weights(x, fn, scale, base, variant)
    return _normalise(mhc_mix(x, pre), variant, norm_weight, norm_eps), post, comb


def mhc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    # As a sum of products, which torch.compile fuses into one loop; a matmul is slower there.
    kept = x if comb is None else (wide(comb, x).unsqueeze(-1) * x.unsqueeze(-2)).sum(-3)
    return (wide(post, x).unsqueeze(-1) * y.unsqueeze(-2) + kept).to(x.dtype)


def mhc_post_pre(
    y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    streams = mhc_post(y, x, post, comb)
    return streams, *mhc_pre(streams, *args, **kwargs)


def mhc_delayed_post_pre(
    y: Tensor,
    x: Tensor,
    pre: Tensor,
    post: Tensor,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    variant: Variant = DEEPSEEK_V4,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    streams = mhc_post(y, x, post, comb)
    u = _normalise(mhc_mix(streams, pre), variant, norm_weight, norm_eps)
    return streams, u, *mhc_weights(streams, fn, scale, base, variant)


def stream_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return rms_norm(x, 1 + wide(weight, x), eps)


def gated_mix(x: Tensor, logits: Tensor) -> Tensor:
    return (wide(logits, x).sigmoid() * x).mean(-2).to(x.dtype)


def mhc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    variant: Variant = DEEPSEEK_V4,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> Tensor:
    if variant.head == "mean":
        u = wide(x).mean(-2).to(x.dtype)
    else:
        u = mhc_mix(x, torch.sigmoid(_projection(x, fn, variant) * scale + base) + variant.pre_eps)
    return _normalise(u, variant, norm_weight, norm_eps)


def product(a: Tensor, b: Tensor) -> Tensor:
    if b.dtype != a.dtype:
        raise TypeError(f"b has dtype {b.dtype}; expected a's, which is {a.dtype}")
    return wide(a) @ wide(b)


def epilogue(sums: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (sums if bias is None else sums + bias).to(dtype)


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    return epilogue(product(a, b), bias, out_dtype or a.dtype)
