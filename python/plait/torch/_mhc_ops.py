"""The mHC operators' schemas, and the shapes of their results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from plait._variant import Fields, has_comb
from plait.torch._library import Results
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


def _with_rows(x: Tensor, rows: int) -> Results:
    return (x.new_empty((rows, *x.shape[1:])),)


def _weights(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, variant: Fields) -> Results:
    return _gates(x), _gates(x), _comb(x, variant), _saved(x, fn)


def _pre(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, variant: Fields, *_: Any) -> Results:
    return _row(x), _gates(x), _comb(x, variant), _saved(x, fn)


def _post_pre(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, *params: Any) -> Results:
    return x.new_empty(x.shape), *_pre(x, *params)


_POST = "Tensor y, Tensor x, Tensor post, Tensor? comb"
_PARAMS = "Tensor fn, Tensor scale, Tensor base, float[] variant"
_NORM = "Tensor? norm_weight, float? norm_eps"

STATIC_PRE = Operator(
    "static_pre",
    "Tensor x, Tensor h",
    1,
    lambda x, h: _with_rows(x, x.shape[0] // h.shape[0]),
    takes_out=True,
)
STATIC_POST = Operator(
    "static_post",
    "Tensor y, Tensor h",
    1,
    lambda y, h: _with_rows(y, y.shape[0] * h.shape[0]),
    takes_out=True,
)
STATIC_RES = Operator(
    "static_res", "Tensor x, Tensor h", 1, lambda x, h: (x.new_empty(x.shape),), takes_out=True
)
WEIGHTS = Operator("mhc_weights", f"Tensor x, {_PARAMS}", 3, _weights, saves=True)
MIX = Operator("mhc_mix", "Tensor x, Tensor pre", 1, lambda x, pre: (_row(x),))
PRE = Operator("mhc_pre", f"Tensor x, {_PARAMS}, {_NORM}", 3, _pre, saves=True)
POST = Operator("mhc_post", _POST, 1, lambda y, x, *_: (x.new_empty(x.shape),), takes_out=True)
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
    lambda x, fn, *_: (_row(x), _saved(x, fn)),
    saves=True,
)
SINKHORN = Operator(
    "sinkhorn",
    "Tensor logits, float[] variant",
    1,
    lambda logits, variant: (logits.new_empty(logits.shape, dtype=torch.float32),),
)
