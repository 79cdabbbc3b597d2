"""The mHC operators' schemas, and the shapes of their results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from plait._variant import Fields, has_comb
from plait.torch._library import Results, require_axes, require_shape
from plait.torch._operator import Operator


def _row(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1]))


def _gates(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _comb(x: Tensor, variant: Fields) -> Tensor | None:
    shape = (*x.shape[:-1], x.shape[-2])
    return x.new_empty(shape, dtype=torch.float32) if has_comb(variant) else None


def _saved(x: Tensor, fn: Tensor | None) -> Tensor | None:
    if fn is None:
        return None
    return x.new_empty((*x.shape[:-2], fn.shape[0] + 1), dtype=torch.float32)


def _require_params(
    x: Tensor, parts: int, fn: Any, scale: Any, base: Any, norm_weight: Any
) -> None:
    """`parts` is how many of pre, post and comb the projection gives."""
    require_axes("x", x, 2)
    n, width = x.shape[-2:]
    rows = n * (n + 2 if parts == 3 else parts)
    require_shape("fn", fn, (rows, n * width))
    require_shape("scale", scale, (parts,))
    require_shape("base", base, (rows,))
    require_shape("norm_weight", norm_weight, (width,))


def _static(x: Tensor, h: Tensor, axes: int, reads_streams: bool, writes_streams: bool) -> Results:
    require_axes("the input", x, 1)
    require_axes("h", h, 1)
    n = h.shape[0]
    require_shape("h", h, (n,) * axes)
    items = x.shape[0] // n if reads_streams else x.shape[0]
    require_shape("x", x if reads_streams else None, (items * n, *x.shape[1:]))
    return (x.new_empty((items * n if writes_streams else items, *x.shape[1:])),)


def _weights(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, variant: Fields) -> Results:
    _, *rest = _pre(x, fn, scale, base, variant, None, None)
    return _gates(x), *rest


def _mix(x: Tensor, pre: Tensor) -> Results:
    require_axes("x", x, 2)
    require_shape("pre", pre, x.shape[:-1])
    return (_row(x),)


def _pre(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, variant: Fields, *norm: Any
) -> Results:
    _require_params(x, 3 if has_comb(variant) else 2, fn, scale, base, norm[0])
    return _row(x), _gates(x), _comb(x, variant), _saved(x, fn)


def _post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Results:
    require_axes("x", x, 2)
    require_shape("y", y, (*x.shape[:-2], x.shape[-1]))
    require_shape("post", post, x.shape[:-1])
    require_shape("comb", comb, (*x.shape[:-1], x.shape[-2]))
    return (x.new_empty(x.shape),)


def _post_pre(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, *params: Any) -> Results:
    return *_post(y, x, post, comb), *_pre(x, *params)


def _head(x: Tensor, fn: Any, scale: Any, base: Any, variant: Fields, *norm: Any) -> Results:
    _require_params(x, 1, fn, scale, base, norm[0])
    return _row(x), _saved(x, fn)


def _sinkhorn(logits: Tensor, variant: Fields) -> Results:
    require_axes("logits", logits, 2)
    require_shape("logits", logits, (*logits.shape[:-1], logits.shape[-2]))
    return (logits.new_empty(logits.shape, dtype=torch.float32),)


_POST = "Tensor y, Tensor x, Tensor post, Tensor? comb"
_PARAMS = "Tensor fn, Tensor scale, Tensor base, float[] variant"
_NORM = "Tensor? norm_weight, float? norm_eps"

STATIC_PRE = Operator(
    "static_pre",
    "Tensor x, Tensor h",
    1,
    lambda x, h: _static(x, h, 1, True, False),
    takes_out=True,
)
STATIC_POST = Operator(
    "static_post",
    "Tensor y, Tensor h",
    1,
    lambda y, h: _static(y, h, 1, False, True),
    takes_out=True,
)
STATIC_RES = Operator(
    "static_res", "Tensor x, Tensor h", 1, lambda x, h: _static(x, h, 2, True, True), takes_out=True
)
WEIGHTS = Operator("mhc_weights", f"Tensor x, {_PARAMS}", 3, _weights, saves=True)
MIX = Operator("mhc_mix", "Tensor x, Tensor pre", 1, _mix)
PRE = Operator("mhc_pre", f"Tensor x, {_PARAMS}, {_NORM}", 3, _pre, saves=True)
POST = Operator("mhc_post", _POST, 1, _post, takes_out=True)
POST_PRE = Operator(
    "mhc_post_pre",
    f"{_POST}, {_PARAMS}, {_NORM}",
    4,
    _post_pre,
    takes_out=True,
    saves=True,
    keeps_first=True,
)
HEAD = Operator(
    "mhc_head",
    f"Tensor x, {_PARAMS.replace('Tensor', 'Tensor?')}, {_NORM}",
    1,
    _head,
    saves=True,
)
SINKHORN = Operator("sinkhorn", "Tensor logits, float[] variant", 1, _sinkhorn)
