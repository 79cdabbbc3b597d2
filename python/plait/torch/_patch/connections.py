"""The patched hyper-connection and head modules."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._variant import Variant
from plait.torch._mhc import mhc_head, mhc_post_pre, mhc_pre
from plait.torch._patch.classes import Patched
from plait.torch._patch.families import Family, eps_of
from plait.torch._prepare import prepare, unwrap


class Entry(NamedTuple):
    """The streams before a sublayer, its input, and the weights that will add its output."""

    x: Tensor
    u: Tensor
    post: Tensor
    comb: Tensor | None


class _Projection(Patched):
    """Holds the variant, and for a frozen model a snapshot of fn that it keeps from going stale."""

    _plait_fn_name: str
    _plait_variant: Variant
    _plait_frozen: bool
    _plait_snapshot: Tensor | None

    def _plait_set_up(self, variant: Variant, frozen: bool) -> None:
        self._plait_variant = variant
        self._plait_frozen = frozen
        self._plait_refresh()

    def _plait_refresh(self) -> None:
        fn = getattr(self, self._plait_fn_name, None)
        usable = (
            type(fn) is torch.nn.Parameter
            and (fn.is_cpu or fn.is_cuda)
            and fn.dtype in (torch.float32, torch.float16, torch.bfloat16)
        )
        self._plait_snapshot = (
            unwrap(prepare(fn)) if fn is not None and usable and self._plait_frozen else None
        )

    def _plait_fn(self) -> Any:
        fn = getattr(self, self._plait_fn_name, None)
        if self._plait_snapshot is None or fn is None:
            return fn
        if fn.requires_grad and torch.is_grad_enabled():
            self._plait_snapshot = None  # an optimizer step may follow
            return fn
        return self._plait_snapshot

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._plait_refresh()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._plait_refresh()
        return self


class Connection(_Projection):
    _plait_fn_name = "fn"

    def configure(self: Any, family: Family, frozen: bool) -> None:
        choices: dict[str, Any] = {"eps": self.hc_eps, "rms_eps": eps_of(self.input_norm)}
        if family.variant == "hy4":
            choices |= {"post_gain": self.hc_post_magnitude, "post_eps": self.hc_eps}
        else:
            choices["iterations"] = max(self.hc_sinkhorn_iters, 1)  # the first always runs
        self._plait_set_up(Variant.named(family.variant, **choices), frozen)

    def forward(self: Any, hidden_streams: Tensor, *, plait_fused: Any = None) -> Any:
        """Without `plait_fused`, returns what the original does. With it, an Entry.

        The fused call comes through here so that offloaded weights are fetched for it. It brings
        the last sublayer's (y, post, comb), if that post is still to do, and the kernel's options.
        """
        previous, options = plait_fused or (None, {})
        params = (self._plait_fn(), self.scale, self.base)
        if previous is not None:
            y, post, comb = previous
            return Entry(
                *mhc_post_pre(
                    y, hidden_streams, post, comb, *params, variant=self._plait_variant, **options
                )
            )
        u, post, comb = mhc_pre(hidden_streams, *params, variant=self._plait_variant, **options)
        if plait_fused is not None:
            return Entry(hidden_streams, u, post, comb)
        return (post, u) if comb is None else (post, comb, u)


class Head(_Projection):
    _plait_fn_name = "hc_fn"

    def configure(self: Any, family: Family, frozen: bool) -> None:
        variant = Variant.named(family.variant)
        if variant.head == "gated":
            variant = Variant.named(family.variant, eps=self.eps, rms_eps=eps_of(self.input_norm))
        self._plait_set_up(variant, frozen)

    def forward(self, x: Tensor) -> Tensor:
        scale, base = getattr(self, "hc_scale", None), getattr(self, "hc_base", None)
        return mhc_head(x, self._plait_fn(), scale, base, variant=self._plait_variant)
