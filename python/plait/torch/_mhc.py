"""The mHC operators on tensors. Their namesakes in `plait` describe them."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from torch import Tensor

from plait._prepared import Prepared
from plait._variant import Variant, epsilon_of, fields_of, has_comb
from plait.torch import _mhc_ops as ops
from plait.torch._prepare import unwrap


def static_pre(x: Tensor, h: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`plait.static_pre` on tensors."""
    return ops.STATIC_PRE(x, h, out)


def static_post(y: Tensor, h: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`plait.static_post` on tensors."""
    return ops.STATIC_POST(y, h, out)


def static_res(x: Tensor, h: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`plait.static_res` on tensors."""
    return ops.STATIC_RES(x, h, out)


def mhc_weights(
    x: Tensor,
    fn: Tensor | Prepared,
    scale: Tensor,
    base: Tensor,
    *,
    variant: str | Variant = "deepseek_v4",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`plait.mhc_weights` on tensors: returns pre, post and comb."""
    fields = fields_of(variant)
    pre, post, comb = ops.WEIGHTS(x, unwrap(fn), scale, base, fields)
    return pre, post, comb if has_comb(fields) else None


def mhc_mix(x: Tensor, pre: Tensor) -> Tensor:
    """`plait.mhc_mix` on tensors."""
    return ops.MIX(x, pre)


def mhc_pre(
    x: Tensor,
    fn: Tensor | Prepared,
    scale: Tensor,
    base: Tensor,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`plait.mhc_pre` on tensors: returns u, post and comb."""
    fields = fields_of(variant)
    u, post, comb = ops.PRE(x, unwrap(fn), scale, base, fields, norm_weight, epsilon_of(norm_eps))
    return u, post, comb if has_comb(fields) else None


def mhc_post(
    y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, *, out: Tensor | None = None
) -> Tensor:
    """`plait.mhc_post` on tensors."""
    return ops.POST(y, x, post, comb, out)


def mhc_post_pre(
    y: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
    fn: Tensor | Prepared,
    scale: Tensor,
    base: Tensor,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`plait.mhc_post_pre` on tensors: returns the new streams, and their u, post and comb."""
    fields = fields_of(variant)
    streams, u, next_post, next_comb = ops.POST_PRE(
        y, x, post, comb, unwrap(fn), scale, base, fields, norm_weight, epsilon_of(norm_eps), out
    )
    return streams, u, next_post, next_comb if has_comb(fields) else None


def mhc_head(
    x: Tensor,
    fn: Tensor | Prepared | None,
    scale: Tensor | None,
    base: Tensor | None,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> Tensor:
    """`plait.mhc_head` on tensors."""
    fields = fields_of(variant)
    return ops.HEAD(x, unwrap(fn), scale, base, fields, norm_weight, epsilon_of(norm_eps))


def sinkhorn(logits: Tensor, *, variant: str | Variant = "deepseek_v4") -> Tensor:
    """`plait.sinkhorn` on tensors."""
    return ops.SINKHORN(logits, fields_of(variant))
