"""The choices in which models' mHC differ."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, get_args

from plait import _core
from plait._arguments import index_of, real_number

# In the order of the C enumerations.
Comb = Literal["sinkhorn", "sinkhorn_transposed", "identity", "sinkhorn_by_target"]
Head = Literal["gated", "mean"]
_COMBS, _HEADS = get_args(Comb), get_args(Head)

# A variant as the extension and torch's schemas carry it: the fields of plait_variant, in order.
Fields = tuple[float, ...]

_NAMES = ("deepseek_v4", "glm5", "hy4", "paper", "megatron", "liger", "xing4", "openpangu2")
_NAMED = {name: tuple(_core.variant_named(name)) for name in _NAMES}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Accepted wherever a variant's name is. The defaults are those of "deepseek_v4".

    Attributes:
        iterations: Rounds of Sinkhorn, from 1 to 1000.
        eps: Added to pre, and throughout Sinkhorn.
        rms_eps: Added to the streams' mean square.
        post_gain: post is `post_gain * sigmoid + post_eps`.
        post_eps: See `post_gain`.
        comb: "sinkhorn"; "sinkhorn_transposed", whose logits are indexed [target, source];
            "sinkhorn_by_target", which also iterates in that order, and transposes last; or
            "identity", which has no logits and makes comb None.
        head: "gated"; or "mean", which takes None for its parameters.
        pre_omits_eps: Whether eps is only Sinkhorn's.
        rms_eps_is_outside: Whether the streams are divided by `rms + rms_eps`.
        comb_limit: comb's logits are clamped to this size, unless it is 0.
    """

    iterations: int = 20
    eps: float = 1e-6
    rms_eps: float = 1e-6
    post_gain: float = 2.0
    post_eps: float = 0.0
    comb: Comb = "sinkhorn"
    head: Head = "gated"
    pre_omits_eps: bool = False
    rms_eps_is_outside: bool = False
    comb_limit: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.iterations, Integral):
            raise TypeError(f"iterations is {self.iterations!r}; expected a whole number")
        for name in ("eps", "rms_eps", "post_gain", "post_eps", "comb_limit"):
            real_number(name, getattr(self, name))
        for name in ("pre_omits_eps", "rms_eps_is_outside"):
            if getattr(self, name) not in (False, True):
                raise TypeError(f"{name} is {getattr(self, name)!r}; expected True or False")
        index_of("comb", self.comb, _COMBS)
        index_of("head", self.head, _HEADS)

    @property
    def pre_eps(self) -> float:
        """What is added to pre."""
        return 0.0 if self.pre_omits_eps else self.eps

    @staticmethod
    def named(name: str, **changes: Any) -> Variant:
        """Returns the variant of a name, such as "glm5", with any fields changed."""
        return replace(variant_of(fields_of(name)), **changes)


# So that pickles name the public path, and outlive any move of this file.
Variant.__module__ = "plait"


def fields_of(variant: str | Variant) -> Fields:
    if isinstance(variant, str):
        if variant not in _NAMED:
            raise ValueError(f"variant is {variant!r}; expected one of {tuple(_NAMED)}")
        return _NAMED[variant]
    if not isinstance(variant, Variant):
        raise TypeError(f"variant is {variant!r}; expected a name or a plait.Variant")
    return (
        float(_COMBS.index(variant.comb)),
        float(_HEADS.index(variant.head)),
        float(variant.iterations),
        float(variant.eps),
        float(variant.rms_eps),
        float(variant.post_gain),
        float(variant.post_eps),
        float(variant.pre_omits_eps),
        float(variant.rms_eps_is_outside),
        float(variant.comb_limit),
    )


def variant_of(fields: Fields) -> Variant:
    comb, head, iterations, eps, rms_eps, post_gain, post_eps = fields[:7]
    pre_omits_eps, rms_eps_is_outside, comb_limit = fields[7:]
    return Variant(
        iterations=int(iterations),
        eps=eps,
        rms_eps=rms_eps,
        post_gain=post_gain,
        post_eps=post_eps,
        comb=_COMBS[int(comb)],
        head=_HEADS[int(head)],
        pre_omits_eps=bool(pre_omits_eps),
        rms_eps_is_outside=bool(rms_eps_is_outside),
        comb_limit=comb_limit,
    )


def epsilon_of(norm_eps: float | None) -> float | None:
    return None if norm_eps is None else real_number("norm_eps", norm_eps)
