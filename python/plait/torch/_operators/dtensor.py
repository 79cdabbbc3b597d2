"""Runs an operator on DTensors: on their shards where it can, and otherwise on whole copies.

For each axis of the mesh it takes the first way of cutting the work that an operand already
follows, and redistributes the others to match. Ordinary tensors count as replicated.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from plait._group import RUN
from plait._schema import Schema
from plait.torch._operators.library import Results, as_tuple
from plait.torch._operators.plain_layers import block_length
from plait.torch._operators.routes import DTYPES

# The axes that follow the tokens, in the operators that treat each token alone.
_AXES_OF_TOKEN = {"x": 2, "y": 1, "pre": 1, "post": 1, "comb": 2, "logits": 2}


class _Cut(NamedTuple):
    axes: dict[str, int]  # of the operands that are sharded. The first has the results' size
    result: int | None  # the results' axis. None if the ranks' results add up


def _cuts_of_linear(named: dict[str, Any], ranks: int) -> Iterator[_Cut]:
    x, weight, scales = named["x"], named["weight"], named["scales"]
    last = x.dim() - 1
    for axis, others, result in ((0, {"bias": 0}, last), (1, {"x": last}, None)):
        size = x.shape[-1] if axis else weight.shape[0]
        unit = 1 if scales is None else RUN if axis else 1
        if scales is not None and scales.dim() > axis and scales.shape[axis] > 1:
            unit, others = named["layout"][axis], {**others, "scales": axis}
        if (
            weight.dim() == 2
            and (scales is None or (unit and size % (unit * ranks) == 0))
            and not any(named["layout"][2:])
        ):
            yield _Cut({"weight": axis, **others}, result)


def _cuts(schema: Schema, named: dict[str, Any], ranks: int) -> Iterator[_Cut]:
    """Those that leave the weights where they are come first."""
    name, first = schema.name, next(iter(named.values()))
    last = first.dim() - 1
    if name == "matmul" and (named["b"].dim() == 2 or schema.takes_panels):
        if named["b"].dim() == 2:
            yield from (_Cut({"b": 1, "bias": 0}, last), _Cut({"b": 0, "a": last}, None))
        yield from (_Cut({"a": axis}, axis) for axis in range(last))
    elif name in ("linear", "rms_norm", "activation"):
        yield from _cuts_of_linear(named, ranks) if name == "linear" else ()
        yield from (_Cut({"x": axis}, axis) for axis in range(last + (name == "activation")))
    elif name == "grouped_linear":
        yield from (_Cut({"x": axis, "experts": axis}, axis) for axis in range(last - 1))
    elif name == "attention":
        for axis in range(1 + (named["k"].shape[1] % ranks == 0)):
            has_own_mask = named["mask"] is not None and named["mask"].shape[axis] > 1
            sharded = dict.fromkeys(("q", "k", "v", *["mask"] * has_own_mask), axis)
            yield _Cut(sharded | ({"sinks": 0} if axis else {}), axis)
    elif name.startswith("mhc_") or name == "sinkhorn":
        of_tokens = [each for each in named if each in _AXES_OF_TOKEN]
        for axis in range(first.dim() - _AXES_OF_TOKEN[of_tokens[0]]):
            yield _Cut(dict.fromkeys(of_tokens, axis), axis)


def _is_followed(cut: _Cut, named: dict[str, Any], mesh_axis: int) -> bool:
    return any(
        isinstance(named[name], DTensor) and named[name].placements[mesh_axis] == Shard(axis)
        for name, axis in cut.axes.items()
    )


def _with_blocks(named: dict[str, Any]) -> list[int]:
    """A shard's shape might suggest other blocks than the whole's."""
    layout, scales = list(named["layout"]), named["scales"]
    for axis, size in enumerate((named["weight"].shape[0], named["x"].shape[-1])):
        count = scales.shape[axis] if scales.dim() > axis else 1
        layout[axis] = layout[axis] or block_length(size, count)
    return layout


def _spread(value: Tensor, mesh: Any) -> DTensor:
    if isinstance(value, DTensor):
        return value
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _as_bytes(name: str, value: DTensor) -> DTensor:
    """Gloo carries no 8-bit floats, and no gradient reaches them."""
    if any(placement.is_partial() for placement in value.placements):
        raise ValueError(
            f"{name} has placements {value.placements}; expected no Partial one for {value.dtype}"
        )
    codes = value.to_local().view(torch.uint8)
    return DTensor.from_local(
        codes, value.device_mesh, value.placements, shape=value.shape, stride=value.stride()
    )


def _local(name: str, value: Tensor, mesh: Any, cuts: Sequence[_Cut | None]) -> Tensor:
    axes = [None if cut is None else cut.axes.get(name) for cut in cuts]
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    # An operand that all ranks hold gets a part of its gradient from each.
    of_gradient = [
        Partial() if cut is not None and axis is None else placement
        for cut, axis, placement in zip(cuts, axes, placements, strict=True)
    ]
    whole = _spread(value, mesh)
    if value.is_floating_point() and value.dtype.itemsize == 1:
        return _as_bytes(name, whole).redistribute(mesh, placements).to_local().view(value.dtype)
    return whole.redistribute(mesh, placements).to_local(grad_placements=of_gradient)


def _whole(local: Tensor, named: dict[str, Any], mesh: Any, cuts: Sequence[_Cut | None]) -> DTensor:
    shape = list(local.shape)
    placements: list[Placement] = []
    for cut in cuts:
        if cut is None or cut.result is None:
            placements.append(Replicate() if cut is None else Partial())
            continue
        name, axis = next(iter(cut.axes.items()))
        shape[cut.result] = named[name].shape[axis]
        placements.append(Shard(cut.result))
    like = torch.empty(shape, device="meta")
    result = DTensor.from_local(
        local.contiguous(), mesh, placements, shape=like.shape, stride=like.stride()
    )
    return result.redistribute(
        mesh, [Replicate() if each.is_partial() else each for each in placements]
    )


def run(operator: Callable[..., Any], schema: Schema, arguments: Sequence[Any]) -> Results:
    named = dict(zip(schema.names, arguments, strict=True))
    meshes = {name: each.device_mesh for name, each in named.items() if isinstance(each, DTensor)}
    first, mesh = next(iter(meshes.items()))
    for name, other in meshes.items():
        if other != mesh:
            raise ValueError(f"{schema.name}: {name} is on {other}, but {first} is on {mesh}")
    if schema.name == "linear" and named["scales"] is not None:
        named["layout"] = _with_blocks(named)
    cuts = [
        next(
            (cut for cut in _cuts(schema, named, mesh.size()) if _is_followed(cut, named, axis)),
            None,
        )
        for axis in range(mesh.ndim)
    ]
    given = dict(named)
    # Sums between ranks are made in fp32, and then get the bias and their one rounding.
    summed = [axis for axis, cut in enumerate(cuts) if cut is not None and cut.result is None]
    if summed:
        given |= {
            "bias": None,
            "out_dtype": DTYPES.index(torch.float32) * (arguments[0].dtype in DTYPES),
        }
    if schema.name == "linear" and len(summed) == 1:
        each, rest = divmod(named["x"].shape[-1], mesh.size(summed[0]))
        if each % RUN == rest == 0:
            part = (each * mesh.get_local_rank(summed[0]), named["x"].shape[-1])
            given["layout"] = [*named["layout"][:2], *part]
    locals_ = [
        _local(name, value, mesh, cuts) if isinstance(value, Tensor) else value
        for name, value in given.items()
    ]
    results = as_tuple(operator(*locals_, *[None] * schema.takes_out))
    wholes = [None if each is None else _whole(each, named, mesh, cuts) for each in results]
    if not summed:
        return tuple(wholes)
    total: Any = wholes[0]
    total = total if named["bias"] is None else total + _spread(named["bias"], mesh)
    return (total.to(DTYPES[named["out_dtype"]] or arguments[0].dtype),)
