"""The plain definitions of the operators inside a sublayer. plain.py says what they are for."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from plait.torch._operators.plain import epilogue, wide

_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.sigmoid,
    functional.silu,
    lambda x: functional.gelu(x, approximate="tanh"),
    functional.softplus,
    torch.exp,
)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def block_length(size: int, count: int) -> int:
    if count <= 1:
        return size
    power = 1 << ((size - 1) // count).bit_length()
    return power if -(-size // power) == count else size // count


def widen(
    weight: Tensor, scales: Tensor | None, layout: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """The values of one matrix, or of a stack of them. `layout` is plait_linear_options."""
    if scales is None:
        return weight.to(dtype)
    if weight.is_floating_point():
        values = weight.to(dtype)
    else:
        table = torch.tensor(
            [*_E2M1, *(-value for value in _E2M1)], dtype=dtype, device=weight.device
        )
        values = table[torch.stack([weight & 15, weight >> 4 & 15], -1).flatten(-2).int()]
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    factors = scales.to(dtype).reshape(*scales.shape, *[1] * (values.dim() - scales.dim()))
    for axis, given, first in ((-2, layout[0], 0), (-1, layout[1], layout[2])):
        size, count = int(values.shape[axis]), int(factors.shape[axis])
        length = max(given or block_length(size, count), 1)
        places = torch.arange(size, device=weight.device) + first % length
        factors = factors.index_select(axis, places // length)
    return values * factors


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    layout: Sequence[int] = (0, 0, 0, 0),
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    rows = wide(x)
    matrix = widen(weight, scales, layout, rows.dtype)
    return epilogue(rows @ matrix.T, bias, out_dtype or x.dtype)


def grouped_linear(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    layout: Sequence[int] = (0, 0, 0, 0),
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Every expert takes every row, so that no shape depends on a value."""
    total = wide(x).new_zeros((*experts.shape, weights.shape[1]))
    for expert in range(0 if x.is_meta else weights.shape[0]):
        is_own = (experts == expert).unsqueeze(-1)
        own_bias, own_scales = (None if each is None else each[expert] for each in (bias, scales))
        rows = torch.where(is_own, wide(x), 0)
        product = linear(rows, weights[expert], own_bias, own_scales, layout)
        total = torch.where(is_own, product, total)
    return total.to(out_dtype or x.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    causal: int = 0,
    window: int = 0,
    scale: float = 1.0,
) -> Tensor:
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    by_head, by_group = (batch, heads, queries), (batch, groups, heads // groups * queries)
    query_positions = torch.arange(keys - queries, keys, device=q.device)
    after = torch.arange(keys, device=q.device) - query_positions[:, None]
    is_hidden = ((after > 0) & bool(causal)) | ((after.abs() >= window) & (window > 0))
    if mask is not None:
        is_masked = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
        is_hidden = is_hidden | is_masked
    # Padding may hold anything, and must not reach a result or a gradient.
    is_unused = is_hidden.expand(*by_head, keys).reshape(*by_group, keys).all(2).unsqueeze(-1)
    used_k, used_v = (wide(each).masked_fill(is_unused, 0) for each in (k, v))
    scores = (wide(q).reshape(*by_group, width) @ used_k.mT).view(*by_head, keys) * scale
    if mask is not None and mask.dtype != torch.bool:
        scores = scores + mask
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    sink = sink.clamp(min=torch.finfo(scores.dtype).min).view(heads, 1, 1).expand(*by_head, 1)
    weights = torch.cat([scores.masked_fill(is_hidden, -torch.inf), sink], -1).softmax(-1)[..., :-1]
    return (weights.reshape(*by_group, keys) @ used_v).view(*by_head, v.shape[-1]).to(q.dtype)


def activation(x: Tensor, function: int) -> Tensor:
    return _ACTIVATIONS[function](wide(x)).to(x.dtype)
