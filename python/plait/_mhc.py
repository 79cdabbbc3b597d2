"""The mHC operators on NumPy and DLPack arrays.

x is [..., n, D]; y and u are [..., D]; pre and post are [..., n]; comb is [..., n, n], indexed
[source, target], or None where it is the identity. u and the new streams have x's type; pre, post
and comb are returned in float32.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from plait._numpy import FRONTEND, Array, Input, unwrap
from plait._prepared import Prepared
from plait._variant import Variant, epsilon_of, fields_of


def static_pre(x: Input, h: Input, *, out: Array | None = None) -> Array:
    """`out[b] = sum(h[n] * x[b*N + n] for n)`, where x is [B*N, ...] and h is [N]."""
    return FRONTEND.static_pre(x, h, out)


def static_post(y: Input, h: Input, *, out: Array | None = None) -> Array:
    """`out[b*N + n] = h[n] * y[b]`, where y is [B, ...] and h is [N]."""
    return FRONTEND.static_post(y, h, out)


def static_res(x: Input, h: Input, *, out: Array | None = None) -> Array:
    """`out[b*N + t] = sum(h[r, t] * x[b*N + r] for r)`, where h is [N, N]. `out` may be x."""
    return FRONTEND.static_res(x, h, out)


def mhc_weights(
    x: Input,
    fn: Input | Prepared,
    scale: Input,
    base: Input,
    *,
    variant: str | Variant = "deepseek_v4",
) -> tuple[Array, Array, Array | None]:
    """Returns each token's pre, post and comb."""
    return FRONTEND.mhc_weights(x, unwrap(fn), scale, base, fields_of(variant))


def mhc_mix(x: Input, pre: Input) -> Array:
    """Returns `u = sum(pre[i] * x[i] for i)`."""
    return FRONTEND.mhc_mix(x, pre)


def mhc_pre(
    x: Input,
    fn: Input | Prepared,
    scale: Input,
    base: Input,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Input | None = None,
    norm_eps: float | None = None,
) -> tuple[Array, Array, Array | None]:
    """Returns a sublayer's input u, and the post and comb that `mhc_post` needs after it.

    With `norm_weight`, u is RMS-normalised and scaled. `norm_eps` defaults to rms_eps.
    """
    return FRONTEND.mhc_pre(
        x, unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps)
    )


def mhc_post(
    y: Input, x: Input, post: Input, comb: Input | None, *, out: Array | None = None
) -> Array:
    """Returns the streams `post[j] * y + sum(comb[i, j] * x[i] for i)`. `out` may be x."""
    return FRONTEND.mhc_post(y, x, post, comb, out)


def mhc_post_pre(
    y: Input,
    x: Input,
    post: Input,
    comb: Input | None,
    fn: Input | Prepared,
    scale: Input,
    base: Input,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Input | None = None,
    norm_eps: float | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array, Array | None]:
    """`mhc_post` and then `mhc_pre`, in one pass and with the same bits.

    Returns the new streams, and their u, post and comb. `out` receives the streams, and may be x.
    """
    params = (unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps))
    return FRONTEND.mhc_post_pre(y, x, post, comb, *params, out)


def mhc_head(
    x: Input,
    fn: Input | Prepared | None,
    scale: Input | None,
    base: Input | None,
    *,
    variant: str | Variant = "deepseek_v4",
    norm_weight: Input | None = None,
    norm_eps: float | None = None,
) -> Array:
    """Collapses the streams after the last layer. A mean head takes None for its parameters."""
    return FRONTEND.mhc_head(
        x, unwrap(fn), scale, base, fields_of(variant), norm_weight, epsilon_of(norm_eps)
    )


def sinkhorn(logits: Input, *, variant: str | Variant = "deepseek_v4") -> Array:
    """Turns logits [..., n, n] into comb."""
    return FRONTEND.sinkhorn(logits, fields_of(variant))
