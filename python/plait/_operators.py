"""Every operator's schema, signature and docstring, for `plait` and `plait.torch` alike.

This file is loaded once in each package, and that package's `_arrays` says what an array is.

In mHC, x is [..., n, D]; y and u are [..., D]; pre and post are [..., n]; comb is [..., n, n],
indexed [source, target], or None where it is the identity. u and the new streams have x's type;
pre, post and comb are returned in float32.

In a collective, shares are of the first axis: see `Group.share`. `plan` changes how the work is cut
up, and no bit.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from typing import Any, TypeVar

from plait._arguments import function_of, layout_of, real_number, slices_of, split_of, whole_number
from plait._group import Group, Plan, place_of
from plait._prepared import Prepared
from plait._variant import Variant, epsilon_of, fields_of

from ._arrays import (
    code_of,
    constant,
    counted,
    define,
    factors,
    looks_packed,
    quick,
    total_of,
    unwrap,
)

__all__ = [
    "activation",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "attention",
    "gated_mix",
    "grouped_linear",
    "linear",
    "linear_all_reduce",
    "linear_reduce_scatter",
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "mhc_delayed_post_pre",
    "mhc_head",
    "mhc_mix",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "mhc_weights",
    "reduce_scatter",
    "rms_norm",
    "sinkhorn",
    "static_post",
    "static_pre",
    "static_res",
    "stream_norm",
]

Array = TypeVar("Array")

_POST = "Tensor y, Tensor x, Tensor post, Tensor? comb"
_PARAMS = "Tensor fn, Tensor scale, Tensor base, float[] variant"
_NORM = "Tensor? norm_weight, float? norm_eps"
_FACTORS = "Tensor a, Tensor b, Tensor? bias"
_SCALED = "Tensor? bias, Tensor? scales, int[] layout, int out_dtype"
_PLACE = "int group, int[] plan"

STATIC_PRE = define("static_pre(Tensor x, Tensor h) -> out")
STATIC_POST = define("static_post(Tensor y, Tensor h) -> out")
STATIC_RES = define("static_res(Tensor x, Tensor h) -> out")
MHC_WEIGHTS = define(f"mhc_weights(Tensor x, {_PARAMS}) -> pre, post, comb?, saved")
MHC_MIX = define("mhc_mix(Tensor x, Tensor pre) -> u")
MHC_PRE = define(f"mhc_pre(Tensor x, {_PARAMS}, {_NORM}) -> u, post, comb?, saved")
MHC_POST = define(f"mhc_post({_POST}) -> out")
MHC_POST_PRE = define(
    f"mhc_post_pre({_POST}, {_PARAMS}, {_NORM}) -> out, u, next_post, next_comb?, saved"
)
MHC_DELAYED_POST_PRE = define(
    f"mhc_delayed_post_pre(Tensor y, Tensor x, Tensor pre, Tensor post, Tensor? comb, {_PARAMS}, "
    f"{_NORM}) -> out, u, next_pre, next_post, next_comb?, saved",
    on_cuda=False,
)
MHC_HEAD = define(
    f"mhc_head(Tensor x, {_PARAMS.replace('Tensor', 'Tensor?')}, {_NORM}) -> u, saved?"
)
SINKHORN = define("sinkhorn(Tensor logits, float[] variant) -> comb")
STREAM_NORM = define("stream_norm(Tensor x, Tensor weight, float eps) -> out", on_cuda=False)
GATED_MIX = define("gated_mix(Tensor x, Tensor logits) -> u", on_cuda=False)
RMS_NORM = define("rms_norm(Tensor x, Tensor? weight, float eps) -> out", on_cuda=False)
MATMUL = define(f"matmul({_FACTORS}, int out_dtype, int split_k) -> out")
LINEAR = define(f"linear(Tensor x, Tensor weight, {_SCALED}) -> out", on_cuda=False)
GROUPED_LINEAR = define(
    f"grouped_linear(Tensor x, Tensor weights, Tensor experts, {_SCALED}) -> out", on_cuda=False
)
ATTENTION = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, int causal, int window, "
    "float scale) -> out",
    on_cuda=False,
)
ACTIVATION = define("activation(Tensor x, int function) -> out", on_cuda=False)
ALL_REDUCE = define(f"all_reduce(Tensor x, {_PLACE}) -> out")
REDUCE_SCATTER = define(f"reduce_scatter(Tensor x, {_PLACE}) -> out")
ALL_GATHER = define(f"all_gather(Tensor x, {_PLACE}, SymInt total_rows) -> out")
_SLICED = f"{_FACTORS}, {_PLACE}, int out_dtype, int slices"
MATMUL_ALL_REDUCE = define(f"matmul_all_reduce({_SLICED}) -> out")
MATMUL_REDUCE_SCATTER = define(f"matmul_reduce_scatter({_SLICED}) -> out")
_REDUCED = f"Tensor x, Tensor weight, {_SCALED}, {_PLACE}"
LINEAR_ALL_REDUCE = define(f"linear_all_reduce({_REDUCED}) -> out", on_cuda=False)
LINEAR_REDUCE_SCATTER = define(f"linear_reduce_scatter({_REDUCED}) -> out", on_cuda=False)
ALL_GATHER_MATMUL = define(
    f"all_gather_matmul({_FACTORS}, {_PLACE}, int out_dtype, SymInt total_rows, "
    "bool return_gathered) -> out, gathered?"
)


def static_pre(x: Array, h: Array, *, out: Array | None = None) -> Array:
    """`out[b] = sum(h[n] * x[b*N + n] for n)`, where x is [B*N, ...] and h is [N]."""
    return STATIC_PRE(x, h, out)


def static_post(y: Array, h: Array, *, out: Array | None = None) -> Array:
    """`out[b*N + n] = h[n] * y[b]`, where y is [B, ...] and h is [N]."""
    return STATIC_POST(y, h, out)


def static_res(x: Array, h: Array, *, out: Array | None = None) -> Array:
    """`out[b*N + t] = sum(h[r, t] * x[b*N + r] for r)`, where h is [N, N]. `out` may be x."""
    return STATIC_RES(x, h, out)


def mhc_weights(
    x: Array,
    fn: Array | Prepared,
    scale: Array,
    base: Array,
    *,
    variant: str | Variant = "deepseek_v4",
) -> tuple[Array, Array, Array | None]:
    """Returns each token's pre, post and comb."""
    return MHC_WEIGHTS(x, unwrap(fn), scale, base, fields_of(variant))


def mhc_mix(x: Array, pre: Array) -> Array:
    """Returns `u = sum(pre[i] * x[i] for i)`."""
    return MHC_MIX(x, pre)


def mhc_pre(
    x: Array,
    fn: Array | Prepared,
    scale: Array,
    base: Array,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Array | None = None,
    norm_eps: float | None = None,
) -> tuple[Array, Array, Array | None]:
    """Returns a sublayer's input u, and the post and comb that `mhc_post` needs after it.

    With `norm_weight`, u is RMS-normalised and scaled. `norm_eps` defaults to rms_eps.
    """
    return MHC_PRE(
        x, unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps)
    )


def mhc_post(
    y: Array, x: Array, post: Array, comb: Array | None, *, out: Array | None = None
) -> Array:
    """Returns the streams `post[j] * y + sum(comb[i, j] * x[i] for i)`. `out` may be x."""
    return MHC_POST(y, x, post, comb, out)


def mhc_post_pre(
    y: Array,
    x: Array,
    post: Array,
    comb: Array | None,
    fn: Array | Prepared,
    scale: Array,
    base: Array,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Array | None = None,
    norm_eps: float | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array, Array | None]:
    """`mhc_post` and then `mhc_pre`, in one pass and with the same bits.

    Returns the new streams, and their u, post and comb. `out` receives the streams, and may be x.
    """
    params = (unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps))
    return MHC_POST_PRE(y, x, post, comb, *params, out)


def mhc_delayed_post_pre(
    y: Array,
    x: Array,
    pre: Array,
    post: Array,
    comb: Array | None,
    fn: Array | Prepared,
    scale: Array,
    base: Array,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Array | None = None,
    norm_eps: float | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array, Array, Array | None]:
    """DeepSeek-V4.1's step: `mhc_post`, `mhc_mix` by the last step's pre, and `mhc_weights`.

    It takes one pass, and has their bits. Returns the new streams, u, and their own pre, post and
    comb for the next step. `out` receives the streams, and may be x.
    """
    params = (unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps))
    return MHC_DELAYED_POST_PRE(y, x, pre, post, comb, *params, out)


def mhc_head(
    x: Array,
    fn: Array | Prepared | None,
    scale: Array | None,
    base: Array | None,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Array | None = None,
    norm_eps: float | None = None,
) -> Array:
    """Collapses the streams after the last layer. A mean head takes None for its parameters."""
    return MHC_HEAD(
        x, unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps)
    )


def sinkhorn(logits: Array, *, variant: str | Variant = "deepseek_v4") -> Array:
    """Turns logits [..., n, n] into comb."""
    return SINKHORN(logits, fields_of(variant))


def stream_norm(x: Array, weight: Array, *, eps: float = 1e-6, out: Array | None = None) -> Array:
    """Qwen4's norm: each stream's RMS norm times `1 + weight`, which is [n, D]. `out` may be x."""
    return STREAM_NORM(x, weight, real_number("eps", eps), out)


def gated_mix(x: Array, logits: Array) -> Array:
    """Qwen4's mix: the streams' mean of `sigmoid(logits) * x`. logits has x's shape and type."""
    return GATED_MIX(x, logits)


def rms_norm(
    x: Array, weight: Array | None = None, *, eps: float = 1e-6, out: Array | None = None
) -> Array:
    """Returns `x / sqrt(mean(x**2) + eps) * weight`, over the last axis. `out` may be x."""
    return RMS_NORM(x, weight, real_number("eps", eps), out)


def matmul(
    a: Array,
    b: Array | Prepared,
    bias: Array | None = None,
    *,
    out_dtype: Any = None,
    split_k: int | None = None,
    out: Array | None = None,
) -> Array:
    """Returns `a @ b + bias`, where a is [..., K], b is [K, N] and bias is [N].

    Sums are held in float32 and rounded once. Pass `w.T` for weights stored as [N, K]. A batch b
    of [..., K, N] takes a of [..., M, K], and their leading axes broadcast.

    Args:
        out_dtype: a's type or float32. The default is `out`'s, or else a's.
        split_k: The most shares that K is cut into. It changes no bit of the result.
    """
    if looks_packed(b):
        b = b[None]  # type: ignore[index]
        if len(getattr(a, "shape", ())) < 4:  # the leading axis tells it apart, and goes again
            into = None if out is None else out[None]  # type: ignore[index]
            whole: Any = matmul(a, b, bias, out_dtype=out_dtype, split_k=split_k, out=into)
            return whole[0] if out is None else out
    return MATMUL(*factors(a, b, bias, out_dtype, out), split_of(split_k), out)


def _stored(weight: Any, scales: Any) -> Any:
    if looks_packed(weight):
        raise ValueError(f"linear: weight has shape {list(weight.shape)}; expected a matrix [N, K]")
    return unwrap(weight) if scales is None else constant(weight)


def linear(
    x: Array,
    weight: Array | Prepared,
    bias: Array | None = None,
    *,
    scales: Array | None = None,
    block: tuple[int, int] | None = None,
    part: tuple[int, int] | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Returns `x @ weight.T + bias`, where x is [..., K], reading the weight as it is stored.

    The operands' types may differ. Sums are held in float32 and rounded once.

    Args:
        weight: [N, K] of 32 or 16 bits, or float8_e4m3fn. Or MXFP4, as [N, K / 2] of uint8 or int8
            with the low four bits first. No gradient reaches a quantised weight, or its scales.
        scales: Of a quantised weight, one for each block: float32, float8_e8m0fnu or its bytes.
        block: The rows and columns that a scale covers. By default, the powers of two that fit the
            shapes, or else an exact division. Columns are a multiple of 32, or all.
        part: (first, whole): x and the weight are the columns from `first` on of a product with
            `whole`, and are summed as they would be there. `scales` has the blocks that they touch.
        out_dtype: The default is `out`'s, or else x's.
    """
    weight = _stored(weight, scales)
    return LINEAR(
        x, weight, bias, constant(scales), layout_of(block, part), code_of(out_dtype), out
    )


def grouped_linear(
    x: Array,
    weights: Array,
    experts: Array,
    bias: Array | None = None,
    *,
    scales: Array | None = None,
    block: tuple[int, int] | None = None,
    part: tuple[int, int] | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """`linear` for a mixture of experts: `out[t, j] = linear(x[t, j], weights[experts[t, j]])`.

    weights, bias and scales have a first axis of experts. Rows need not be sorted.

    Args:
        x: [..., k, K], or [..., 1, K] if a token's experts share its row.
        experts: [..., k], of int32 or int64. -1 gives a row of zeros.
    """
    weights = weights if scales is None else constant(weights)
    return GROUPED_LINEAR(
        x, weights, experts, bias, constant(scales), layout_of(block, part), code_of(out_dtype), out
    )


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    sinks: Array | None = None,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """Returns `softmax(scale * q @ k.mT + mask) @ v`. A query that sees no key gets zeros.

    Its bits depend only on the keys that it sees. Those that it does not see may hold anything.

    Args:
        q: [B, H, Q, D].
        k: [B, G, T, D], where G divides H. Neighbouring query heads share a head.
        v: [B, G, T, E].
        mask: [B, H, Q, T], with 1 for any size but the last. A bool mask shows the keys where it is
            true. Any other is added, and hides them where it is -inf or its type's lowest value.
        causal: A query sees no later key. The last query stands at the last key.
        window: A query sees only keys fewer than this many positions away.
        sinks: [H]: one more logit for each head, whose value is zero.
        scale: The default is `D ** -0.5`.
    """
    if scale is None:
        shape = getattr(q, "shape", ())
        scale = float(max(int(shape[-1]), 1) ** -0.5) if shape else 1.0
    reach = 0 if window is None else whole_number("window", window, 2**62, 1)
    return ATTENTION(
        q, k, v, mask, sinks, int(bool(causal)), reach, real_number("scale", scale), out
    )


def activation(x: Array, function: str, *, out: Array | None = None) -> Array:
    """Applies "sigmoid", "silu", "gelu_tanh", "softplus" or "exp" to each element. `out` may be x.

    An element has the same bits wherever it lies, which torch's own functions do not promise.
    """
    return ACTIVATION(x, function_of(function), out)


@quick(ALL_REDUCE)
def all_reduce(
    x: Array, group: Group, *, out: Array | None = None, plan: Plan | None = None
) -> Array:
    """Returns the sum of all ranks' x, made in float32 and rounded once. `out` may be x."""
    return ALL_REDUCE(x, *place_of(group, plan), out)


@quick(REDUCE_SCATTER)
def reduce_scatter(
    x: Array, group: Group, *, out: Array | None = None, plan: Plan | None = None
) -> Array:
    """Returns this rank's share of what `all_reduce` does."""
    return REDUCE_SCATTER(x, *place_of(group, plan), out)


@quick(ALL_GATHER, total_of(None))
def all_gather(
    x: Array,
    group: Group,
    *,
    total_rows: int | None = None,
    out: Array | None = None,
    plan: Plan | None = None,
) -> Array:
    """Returns all ranks' x, stacked. With `total_rows`, each has its share of that many."""
    return ALL_GATHER(x, *place_of(group, plan), total_of(total_rows), out)


@counted
def matmul_all_reduce(
    a: Array,
    b: Array | Prepared,
    group: Group,
    *,
    bias: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    plan: Plan | None = None,
    slices: int | None = None,
) -> Array:
    """Returns the sum of all ranks' `a @ b`, plus once the bias, which all ranks pass.

    `slices`, a power of two, cuts the whole K into that many equal ones, which are added as ranks
    are. Then the bits are the same on any number of ranks that divides it. It is for the CPU.
    """
    a, b, bias, code = factors(a, b, bias, out_dtype, out)
    return MATMUL_ALL_REDUCE(a, b, bias, *place_of(group, plan), code, slices_of(slices), out)


@counted
def matmul_reduce_scatter(
    a: Array,
    b: Array | Prepared,
    group: Group,
    *,
    bias: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    plan: Plan | None = None,
    slices: int | None = None,
) -> Array:
    """Returns this rank's share of what `matmul_all_reduce` does."""
    a, b, bias, code = factors(a, b, bias, out_dtype, out)
    return MATMUL_REDUCE_SCATTER(a, b, bias, *place_of(group, plan), code, slices_of(slices), out)


@counted
def linear_all_reduce(
    x: Array,
    weight: Array | Prepared,
    group: Group,
    *,
    bias: Array | None = None,
    scales: Array | None = None,
    block: tuple[int, int] | None = None,
    part: tuple[int, int] | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    plan: Plan | None = None,
) -> Array:
    """Returns the sum of all ranks' `linear`, plus once the bias, which all ranks pass.

    If 2, 4 or 8 ranks each have their `group.columns` of a product, and `part` says so, the bits
    are those of `linear` on the whole.
    """
    settings = (layout_of(block, part), code_of(out_dtype), *place_of(group, plan))
    return LINEAR_ALL_REDUCE(x, _stored(weight, scales), bias, constant(scales), *settings, out)


@counted
def linear_reduce_scatter(
    x: Array,
    weight: Array | Prepared,
    group: Group,
    *,
    bias: Array | None = None,
    scales: Array | None = None,
    block: tuple[int, int] | None = None,
    part: tuple[int, int] | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    plan: Plan | None = None,
) -> Array:
    """Returns this rank's share of what `linear_all_reduce` does."""
    settings = (layout_of(block, part), code_of(out_dtype), *place_of(group, plan))
    return LINEAR_REDUCE_SCATTER(x, _stored(weight, scales), bias, constant(scales), *settings, out)


@counted
def all_gather_matmul(
    a: Array,
    b: Array | Prepared,
    group: Group,
    *,
    bias: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    total_rows: int | None = None,
    return_gathered: bool = False,
    plan: Plan | None = None,
) -> Any:
    """Returns `all_gather(a) @ b + bias`, and with `return_gathered` the gathered a after it."""
    a, b, bias, code = factors(a, b, bias, out_dtype, out)
    settings = (*place_of(group, plan), code, total_of(total_rows), bool(return_gathered))
    results = ALL_GATHER_MATMUL(a, b, bias, *settings, out)
    return results if return_gathered else results[0]
