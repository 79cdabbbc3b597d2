"""Every operator's schema, signature and docstring, for `plait` and `plait.torch` alike.

Each operator is a method of `Frontend`, which has one subclass for NumPy's arrays and one for
torch's tensors. A package's functions are the methods of its one instance, as those of Python's
`random` are.

In mHC, x is [..., n, D]; y and u are [..., D]; pre and post are [..., n]; comb is [..., n, n],
indexed [source, target], or None where it is the identity. u and the new streams have x's type;
pre, post and comb are returned in float32.

In a collective, shares are of the first axis: see `Group.share`. `plan` changes how the work is cut
up, and no bit.
"""

# mypy: disable-error-code="no-any-return"

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from plait._arguments import (
    FUNCTIONS,
    index_of,
    layout_of,
    real_number,
    slices_of,
    split_of,
    total_of,
    whole_number,
)
from plait._group import Group, Plan, counted, place_of
from plait._prepared import Prepared
from plait._schema import Schema
from plait._variant import Variant, epsilon_of, fields_of

Array = TypeVar("Array")
Call = Callable[..., Any]

_POST = "Tensor y, Tensor x, Tensor post, Tensor? comb"
_PARAMS = "Tensor fn, Tensor scale, Tensor base, float[] variant"
_NORM = "Tensor? norm_weight, float? norm_eps"
_FACTORS = "Tensor a, Tensor b, Tensor? bias"
_SCALED = "Tensor? bias, Tensor? scales, int[] layout, int out_dtype"
_PLACE = "int group, int[] plan"
_SLICED = f"{_FACTORS}, {_PLACE}, int out_dtype, int slices"
_REDUCED = f"Tensor x, Tensor weight, {_SCALED}, {_PLACE}"

SCHEMAS = (
    Schema("static_pre(Tensor x, Tensor h) -> out"),
    Schema("static_post(Tensor y, Tensor h) -> out"),
    Schema("static_res(Tensor x, Tensor h) -> out"),
    Schema(f"mhc_weights(Tensor x, {_PARAMS}) -> pre, post, comb?, saved"),
    Schema("mhc_mix(Tensor x, Tensor pre) -> u"),
    Schema(f"mhc_pre(Tensor x, {_PARAMS}, {_NORM}) -> u, post, comb?, saved"),
    Schema(f"mhc_post({_POST}) -> out"),
    Schema(f"mhc_post_pre({_POST}, {_PARAMS}, {_NORM}) -> out, u, next_post, next_comb?, saved"),
    Schema(
        f"mhc_delayed_post_pre(Tensor y, Tensor x, Tensor pre, Tensor post, Tensor? comb, "
        f"{_PARAMS}, {_NORM}) -> out, u, next_pre, next_post, next_comb?, saved",
        on_cuda=False,
    ),
    Schema(f"mhc_head(Tensor x, {_PARAMS.replace('Tensor', 'Tensor?')}, {_NORM}) -> u, saved?"),
    Schema("sinkhorn(Tensor logits, float[] variant) -> comb"),
    Schema("stream_norm(Tensor x, Tensor weight, float eps) -> out", on_cuda=False),
    Schema("gated_mix(Tensor x, Tensor logits) -> u", on_cuda=False),
    Schema("rms_norm(Tensor x, Tensor? weight, float eps) -> out", on_cuda=False),
    Schema(f"matmul({_FACTORS}, int out_dtype, int split_k) -> out"),
    Schema(f"linear(Tensor x, Tensor weight, {_SCALED}) -> out", on_cuda=False),
    Schema(
        f"grouped_linear(Tensor x, Tensor weights, Tensor experts, {_SCALED}) -> out", on_cuda=False
    ),
    Schema(
        "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, int causal, "
        "int window, float scale) -> out",
        on_cuda=False,
    ),
    Schema("activation(Tensor x, int function) -> out", on_cuda=False),
    Schema(f"all_reduce(Tensor x, {_PLACE}) -> out"),
    Schema(f"reduce_scatter(Tensor x, {_PLACE}) -> out"),
    Schema(f"all_gather(Tensor x, {_PLACE}, SymInt total_rows) -> out"),
    Schema(f"matmul_all_reduce({_SLICED}) -> out"),
    Schema(f"matmul_reduce_scatter({_SLICED}) -> out"),
    Schema(f"linear_all_reduce({_REDUCED}) -> out", on_cuda=False),
    Schema(f"linear_reduce_scatter({_REDUCED}) -> out", on_cuda=False),
    Schema(
        f"all_gather_matmul({_FACTORS}, {_PLACE}, int out_dtype, SymInt total_rows, "
        "bool return_gathered) -> out, gathered?"
    ),
)
NAMES = sorted(schema.name for schema in SCHEMAS)


class Frontend(ABC):
    """A subclass supplies the private methods, which are all that depends on the kind of array."""

    def __init__(self, define: Callable[[Schema], Call]) -> None:
        """`define` makes a function that takes a schema's arguments by position, and then `out`."""
        self.calls = {schema.name: define(schema) for schema in SCHEMAS}
        for schema in SCHEMAS:
            method = getattr(type(self), schema.name)
            method = self._collective(method) if "group" in schema.names else method
            # Bound once, so that a function which is pickled comes back as the same object.
            setattr(self, schema.name, MethodType(method, self))

    @abstractmethod
    def _unwrap(self, fn: Any) -> Any:
        """What a call takes for a matrix that may be `Prepared`."""

    @abstractmethod
    def _choose_product(self, name: str, weights: Any) -> tuple[Call, Any]:
        """The call of a product whose weights may be `Prepared`, and what it takes for them."""

    @abstractmethod
    def _factors(self, a: Any, b: Any, bias: Any, out_dtype: Any, out: Any) -> tuple[Any, ...]:
        """A matmul's a, b and bias, and the number of its `out_dtype`."""

    @abstractmethod
    def _code_of(self, out_dtype: Any) -> int:
        """The plait_dtype of a linear's `out_dtype`, or 0 for None."""

    def _weights(self, weight: Any, bias: Any, scales: Any) -> tuple[Any, Any, Any]:
        """A linear's weight, bias and scales, as its call takes them."""
        return weight, bias, scales

    def _total_of(self, total_rows: int | None) -> int:
        return total_of(total_rows)

    def _collective(self, method: Call) -> Call:
        return counted(method)

    def static_pre(self, x: Array, h: Array, *, out: Array | None = None) -> Array:
        """`out[b] = sum(h[n] * x[b*N + n] for n)`, where x is [B*N, ...] and h is [N]."""
        return self.calls["static_pre"](x, h, out)

    def static_post(self, y: Array, h: Array, *, out: Array | None = None) -> Array:
        """`out[b*N + n] = h[n] * y[b]`, where y is [B, ...] and h is [N]."""
        return self.calls["static_post"](y, h, out)

    def static_res(self, x: Array, h: Array, *, out: Array | None = None) -> Array:
        """`out[b*N + t] = sum(h[r, t] * x[b*N + r] for r)`, where h is [N, N]. `out` may be x."""
        return self.calls["static_res"](x, h, out)

    def mhc_weights(
        self,
        x: Array,
        fn: Array | Prepared,
        scale: Array,
        base: Array,
        *,
        variant: str | Variant = "deepseek_v4",
    ) -> tuple[Array, Array, Array | None]:
        """Returns each token's pre, post and comb."""
        return self.calls["mhc_weights"](x, self._unwrap(fn), scale, base, fields_of(variant))

    def mhc_mix(self, x: Array, pre: Array) -> Array:
        """Returns `u = sum(pre[i] * x[i] for i)`."""
        return self.calls["mhc_mix"](x, pre)

    def mhc_pre(
        self,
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
        return self.calls["mhc_pre"](
            x, self._unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps)
        )

    def mhc_post(
        self, y: Array, x: Array, post: Array, comb: Array | None, *, out: Array | None = None
    ) -> Array:
        """Returns the streams `post[j] * y + sum(comb[i, j] * x[i] for i)`. `out` may be x."""
        return self.calls["mhc_post"](y, x, post, comb, out)

    def mhc_post_pre(
        self,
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

        Returns the new streams, and their u, post and comb. `out` takes the streams, and may be x.
        """
        settings = (fields_of(variant), norm_weight, epsilon_of(norm_eps))
        return self.calls["mhc_post_pre"](
            y, x, post, comb, self._unwrap(fn), scale, base, *settings, out
        )

    def mhc_delayed_post_pre(
        self,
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

        It takes one pass, and has their bits. Returns the new streams, u, and their own pre, post
        and comb for the next step. `out` receives the streams, and may be x.
        """
        settings = (fields_of(variant), norm_weight, epsilon_of(norm_eps))
        return self.calls["mhc_delayed_post_pre"](
            y, x, pre, post, comb, self._unwrap(fn), scale, base, *settings, out
        )

    def mhc_head(
        self,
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
        return self.calls["mhc_head"](
            x, self._unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps)
        )

    def sinkhorn(self, logits: Array, *, variant: str | Variant = "deepseek_v4") -> Array:
        """Turns logits [..., n, n] into comb."""
        return self.calls["sinkhorn"](logits, fields_of(variant))

    def stream_norm(
        self, x: Array, weight: Array, *, eps: float = 1e-6, out: Array | None = None
    ) -> Array:
        """Qwen4's norm: each stream's RMS norm times `1 + weight` [n, D]. `out` may be x."""
        return self.calls["stream_norm"](x, weight, real_number("eps", eps), out)

    def gated_mix(self, x: Array, logits: Array) -> Array:
        """Qwen4's mix: the streams' mean of `sigmoid(logits) * x`, both of one shape and type."""
        return self.calls["gated_mix"](x, logits)

    def rms_norm(
        self, x: Array, weight: Array | None = None, *, eps: float = 1e-6, out: Array | None = None
    ) -> Array:
        """Returns `x / sqrt(mean(x**2) + eps) * weight`, over the last axis. `out` may be x."""
        return self.calls["rms_norm"](x, weight, real_number("eps", eps), out)

    def matmul(
        self,
        a: Array,
        b: Array | Prepared,
        bias: Array | None = None,
        *,
        out_dtype: Any = None,
        split_k: int | None = None,
        out: Array | None = None,
    ) -> Array:
        """Returns `a @ b + bias`, where a is [..., K], b is [K, N] and bias is [N].

        Sums are held in float32 and rounded once. Pass `w.T` for weights stored as [N, K]. A batch
        b of [..., K, N] takes a of [..., M, K], and their leading axes broadcast.

        Args:
            out_dtype: a's type or float32. The default is `out`'s, or else a's.
            split_k: The most shares that K is cut into. It changes no bit of the result.
        """
        call, b = self._choose_product("matmul", b)
        return call(*self._factors(a, b, bias, out_dtype, out), split_of(split_k), out)

    def linear(
        self,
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
            weight: [N, K] of 32 or 16 bits, or float8_e4m3fn. Or MXFP4, as [N, K / 2] of uint8 or
                int8 with the low four bits first. No gradient reaches a quantised weight, or its
                scales. Or the result of `prepare_linear`, which has its scales and block.
            scales: Of a quantised weight, one for each block: float32, float8_e8m0fnu or its bytes.
            block: The rows and columns that a scale covers. By default, the powers of two that fit
                the shapes, or else an exact division. Columns are a multiple of 32, or all.
            part: (first, whole): x and the weight are the columns from `first` on of a product with
                `whole`, and are summed as they would be there. `scales` has the blocks that they
                touch.
            out_dtype: The default is `out`'s, or else x's.
        """
        call, weight = self._choose_product("linear", weight)
        weight, bias, scales = self._weights(weight, bias, scales)
        return call(x, weight, bias, scales, layout_of(block, part), self._code_of(out_dtype), out)

    def grouped_linear(
        self,
        x: Array,
        weights: Array | Prepared,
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
        call, weights = self._choose_product("grouped_linear", weights)
        weights, bias, scales = self._weights(weights, bias, scales)
        settings = (layout_of(block, part), self._code_of(out_dtype))
        return call(x, weights, experts, bias, scales, *settings, out)

    def attention(
        self,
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
            mask: [B, H, Q, T], with 1 for any size but the last. A bool mask shows the keys where
                it is true. Any other is added, and hides them where it is -inf or its type's lowest
                value.
            causal: A query sees no later key. The last query stands at the last key.
            window: A query sees only keys fewer than this many positions away.
            sinks: [H]: one more logit for each head, whose value is zero.
            scale: The default is `D ** -0.5`.
        """
        if scale is None:
            shape = getattr(q, "shape", ())
            scale = float(max(int(shape[-1]), 1) ** -0.5) if shape else 1.0
        reach = 0 if window is None else whole_number("window", window, 2**62, 1)
        return self.calls["attention"](
            q, k, v, mask, sinks, int(bool(causal)), reach, real_number("scale", scale), out
        )

    def activation(self, x: Array, function: str, *, out: Array | None = None) -> Array:
        """Applies "sigmoid", "silu", "gelu_tanh", "softplus" or "exp" to each element.

        An element has the same bits wherever it lies, which torch's own functions do not promise.
        `out` may be x.
        """
        return self.calls["activation"](x, index_of("function", function, FUNCTIONS), out)

    def all_reduce(
        self, x: Array, group: Group, *, out: Array | None = None, plan: Plan | None = None
    ) -> Array:
        """Returns the sum of all ranks' x, made in float32 and rounded once. `out` may be x."""
        return self.calls["all_reduce"](x, *place_of(group, plan), out)

    def reduce_scatter(
        self, x: Array, group: Group, *, out: Array | None = None, plan: Plan | None = None
    ) -> Array:
        """Returns this rank's share of what `all_reduce` does."""
        return self.calls["reduce_scatter"](x, *place_of(group, plan), out)

    def all_gather(
        self,
        x: Array,
        group: Group,
        *,
        total_rows: int | None = None,
        out: Array | None = None,
        plan: Plan | None = None,
    ) -> Array:
        """Returns all ranks' x, stacked. With `total_rows`, each has its share of that many."""
        return self.calls["all_gather"](x, *place_of(group, plan), self._total_of(total_rows), out)

    def matmul_all_reduce(
        self,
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

        `slices`, a power of two, cuts the whole K into that many equal ones, which are added as
        ranks are. Then the bits are the same on any number of ranks that divides it. It is for the
        CPU.
        """
        call, b = self._choose_product("matmul_all_reduce", b)
        a, b, bias, code = self._factors(a, b, bias, out_dtype, out)
        return call(a, b, bias, *place_of(group, plan), code, slices_of(slices), out)

    def matmul_reduce_scatter(
        self,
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
        call, b = self._choose_product("matmul_reduce_scatter", b)
        a, b, bias, code = self._factors(a, b, bias, out_dtype, out)
        return call(a, b, bias, *place_of(group, plan), code, slices_of(slices), out)

    def linear_all_reduce(
        self,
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

        If 2, 4 or 8 ranks each have their `group.columns` of a product, and `part` says so, the
        bits are those of `linear` on the whole.
        """
        settings = (layout_of(block, part), self._code_of(out_dtype), *place_of(group, plan))
        call, weight = self._choose_product("linear_all_reduce", weight)
        return call(x, *self._weights(weight, bias, scales), *settings, out)

    def linear_reduce_scatter(
        self,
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
        settings = (layout_of(block, part), self._code_of(out_dtype), *place_of(group, plan))
        call, weight = self._choose_product("linear_reduce_scatter", weight)
        return call(x, *self._weights(weight, bias, scales), *settings, out)

    def all_gather_matmul(
        self,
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
        """Returns `all_gather(a) @ b + bias`, and with `return_gathered` the gathered a too."""
        call, b = self._choose_product("all_gather_matmul", b)
        a, b, bias, code = self._factors(a, b, bias, out_dtype, out)
        settings = (*place_of(group, plan), code, self._total_of(total_rows), bool(return_gathered))
        results = call(a, b, bias, *settings, out)
        return results if return_gathered else results[0]
