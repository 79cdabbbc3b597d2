"""The patched hyper-connection and head modules."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from plait._variant import Variant
from plait.torch._models.patch import probes, watchers
from plait.torch._models.patch.classes import Patched
from plait.torch._models.patch.families import eps_of, origin_of
from plait.torch._operators import mhc_head, mhc_post_pre, mhc_pre
from plait.torch._operators.routes import has_kernels


class Entry(NamedTuple):
    """The streams before a sublayer, its input, and the weights that will add its output."""

    x: Tensor
    u: Tensor
    post: Tensor
    comb: Tensor | None


class _Projection(Patched):
    """Weights and settings are read at each call, so no edit of either can go unnoticed."""

    _plait_names: ClassVar[tuple[str, str, str]]  # of fn, scale and base
    _plait_family: str
    _plait_norm_forward: Any = None  # input_norm's, as it was checked
    _plait_choices: Any = None  # those that the variant was made from
    _plait_made: Variant

    def _plait_read_choices(self) -> dict[str, Any]:
        raise NotImplementedError

    def _plait_sizes(self) -> tuple[int, int]:
        """Of base and of scale."""
        raise NotImplementedError

    def _plait_run(self, x: Tensor) -> Any:
        """Returns what the original does."""
        raise NotImplementedError

    def _plait_variant(self) -> Variant:
        choices = self._plait_read_choices()
        if choices != self._plait_choices:
            self._plait_made = Variant.named(self._plait_family, **choices)
            self._plait_choices = choices
        return self._plait_made

    def _plait_params(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._plait_names]

    def _plait_can_run(self, x: Tensor) -> bool:
        norm = getattr(self, "input_norm", None)
        return (
            self._plait_is_checked()
            and has_kernels(x)
            and (
                (norm is None and self._plait_norm_forward is None)
                or watchers.runs_only(norm, self._plait_norm_forward, may_be_offloaded=True)
            )
        )

    def _plait_compare(self) -> None:
        n, norm = getattr(self, "hc_mult", 4), getattr(self, "input_norm", None)
        origin = origin_of(self._plait_original)
        if origin is None:
            raise ValueError("its forward is not transformers' own")
        self._plait_family = origin.family
        if norm is not None and origin_of(type(norm)) is None:
            return  # the user's own, so it never passes `_plait_can_run`
        rows, parts = self._plait_sizes()
        fn = probes.normal(rows, n * probes.WIDTH, seed=2) / (n * probes.WIDTH) ** 0.5
        params = fn, probes.normal(parts, seed=3), probes.normal(rows, seed=4)
        # Large and unlike each other, so that a term in the wrong place shows.
        members: dict[str, Any] = {"hc_eps": 0.03, "eps": 0.05, "hc_post_magnitude": 1.5}
        members["hc_sinkhorn_iters"] = 3
        members |= zip(self._plait_names, params, strict=True)
        if norm is not None:
            members["input_norm"] = probes.stand_in(norm, type(norm), eps=0.2, variance_epsilon=0.2)
        probe = self._plait_stand_in(_plait_family=origin.family, **members)
        x = probes.tokens(n, probes.WIDTH)
        probes.require_same(lambda x: self._plait_original.forward(probe, x), probe._plait_run, x)
        self._plait_norm_forward = None if norm is None else type(norm).forward
        self._plait_variant()


class Connection(_Projection):
    _plait_names = ("fn", "scale", "base")

    def _plait_read_choices(self: Any) -> dict[str, Any]:
        choices = {"eps": self.hc_eps, "rms_eps": eps_of(self.input_norm)}
        if self._plait_family == "hy4":
            return {**choices, "post_gain": self.hc_post_magnitude, "post_eps": self.hc_eps}
        return {**choices, "iterations": max(self.hc_sinkhorn_iters, 1)}  # the first always runs

    def _plait_sizes(self: Any) -> tuple[int, int]:
        n = self.hc_mult
        return (2 * n, 2) if self._plait_family == "hy4" else (n * (n + 2), 3)

    def _plait_run(self, x: Tensor) -> Any:
        u, post, comb = mhc_pre(x, *self._plait_params(), variant=self._plait_variant())
        return (post, u) if comb is None else (post, comb, u)

    def forward(self, hidden_streams: Tensor, *, plait_fused: Any = None) -> Any:
        """Without `plait_fused`, returns what the original does. With it, an Entry.

        The fused call comes through here so that offloaded weights are fetched for it. It brings
        the last sublayer's (y, post, comb), if that post is still to do, and the kernel's options.
        """
        x = hidden_streams
        if plait_fused is None:
            if self._plait_can_run(x):
                return self._plait_run(x)
            return self._plait_original.forward(self, x)
        pending, options = plait_fused
        params, variant = self._plait_params(), self._plait_variant()
        if pending is None:
            return Entry(x, *mhc_pre(x, *params, variant=variant, **options))
        y, post, comb = pending
        return Entry(*mhc_post_pre(y, x, post, comb, *params, variant=variant, **options))


class Head(_Projection):
    _plait_names = ("hc_fn", "hc_scale", "hc_base")

    def _plait_read_choices(self: Any) -> dict[str, Any]:
        if self._plait_family == "glm5":  # a mean
            return {}
        return {"eps": self.eps, "rms_eps": eps_of(self.input_norm)}

    def _plait_sizes(self) -> tuple[int, int]:
        return getattr(self, "hc_mult", 0), 1

    def _plait_run(self, x: Tensor) -> Tensor:
        variant = self._plait_variant()
        fn, scale, base = self._plait_params() if variant.head == "gated" else (None, None, None)
        return mhc_head(x, fn, scale, base, variant=variant)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self._plait_can_run(args[0]):
            return self._plait_run(args[0])
        return self._plait_original.forward(self, *args, **kwargs)
