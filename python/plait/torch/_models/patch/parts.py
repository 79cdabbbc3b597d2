"""The patched modules inside a sublayer. Off the CPU each runs as it did, unless quantised."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from plait import _core
from plait.torch import _private
from plait.torch._models.patch import attention, probes
from plait.torch._models.patch.classes import Patched
from plait.torch._models.patch.families import eps_of
from plait.torch._models.patch.ranks import Split
from plait.torch._models.patch.same_bits import SameBits, is_ours, ordered_sum, outside_modes
from plait.torch._operators import grouped_linear, linear, mhc_mix, rms_norm

# After a quantised weight's name, that of its scales, as transformers has it.
SCALES = "_scale_inv"


class Part(Patched):
    """One whose numbers are not ours stays with torch, and `left_to_torch` says so."""

    def _plait_compare(self) -> None:
        """By default there is nothing to compare: torch or transformers defines what it does."""

    def _plait_check(self) -> None:
        if "transformers" in sys.modules:
            attention.register()  # a pickled model's config may name it
        try:
            with probes.probing():
                self._plait_compare()
        except Exception:  # whatever a forward that we do not know may raise
            return
        self._plait_checked = self._plait_original.forward


class WithSameBits(Part):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with SameBits():
            return self._plait_original.forward(self, *args, **kwargs)


class Norm(Part):
    """An RMS norm, with a weight or without."""

    _plait_keeps_dtype = True  # whatever its weight's
    _plait_has_weight = False

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _normalise(self, hidden_states)

    def plait_follows_weight_dtype(self) -> bool:
        return self._plait_is_checked() and not self._plait_keeps_dtype

    def _plait_compare(self) -> None:
        self._plait_has_weight = isinstance(getattr(self, "weight", None), Tensor)
        weight = probes.normal(probes.WIDTH, seed=5) if self._plait_has_weight else None
        self._plait_keeps_dtype = probes.require_rms_norm(self, self._plait_original, weight)
        eps_of(self)


@outside_modes
def _normalise(norm: Any, x: Tensor) -> Tensor:
    weight = norm.weight if norm._plait_has_weight else None
    if not (is_ours(x) and (weight is None or is_ours(weight)) and norm._plait_is_checked()):
        return norm._plait_original.forward(norm, x)  # type: ignore[no-any-return]
    if x.dim() == 4 and not x.is_contiguous():  # heads before positions, but not in memory
        out = rms_norm(x.transpose(1, 2), weight, eps=eps_of(norm)).transpose(1, 2)
    else:
        out = rms_norm(x, weight, eps=eps_of(norm))
    if weight is None or weight.dtype == x.dtype or norm._plait_keeps_dtype:
        return out
    return out.to(torch.promote_types(x.dtype, weight.dtype))


class Product(Part):
    """A module whose weights may be quantised."""

    plait_weights: ClassVar[tuple[str, ...]] = ("weight",)
    plait_split: Split | None = None

    def _plait_is_quantised(self) -> bool:
        return any(getattr(self, name).element_size() == 1 for name in self.plait_weights)

    def _plait_takes(self, x: Tensor, weight: Tensor) -> bool:
        return (
            weight.element_size() == 1
            or self.plait_split is not None
            or (is_ours(x) and is_ours(weight) and self._plait_is_checked())
        )

    def _plait_scales(self, name: str, weight: Tensor) -> Tensor | None:
        if weight.element_size() > 1:
            return None
        if is_parametrized(self, name):
            raise ValueError(
                f"{type(self).__name__}.{name} holds quantised codes, so it cannot be "
                "parametrized, as by peft's target_parameters"
            )
        return getattr(self, name + SCALES)  # type: ignore[no-any-return]

    @property
    def compute_dtype(self) -> torch.dtype:
        """peft gives an adapter this type. Without it, an adapter would take that of the codes."""
        if self.plait_split is not None:
            raise ValueError("a model that is split over ranks takes no adapter")
        if not self._plait_is_quantised():
            raise AttributeError("compute_dtype")
        return torch.float32

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """torch would cast values to codes, or codes to values, with no regard for the scales."""
        errors = others[-1]
        for name, own in self.named_parameters(recurse=False):
            dtype = getattr(state.get(prefix + name), "dtype", own.dtype)
            if dtype != own.dtype and 1 in (dtype.itemsize, own.element_size()):
                errors.append(
                    f"{prefix}{name} is {dtype} in the state dict and {own.dtype} in the model; a "
                    "quantised weight or its scales cannot be cast"
                )
                return
        super()._load_from_state_dict(state, prefix, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and its kin move codes and scales, and cast neither."""
        names = [name for name in self.plait_weights if getattr(self, name).element_size() == 1]
        fixed = {id(getattr(self, name + suffix)) for name in names for suffix in ("", SCALES)}

        def apply(tensor: Tensor) -> Tensor:
            if id(tensor) not in fixed:
                return fn(tensor)
            bits = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)
            moved = fn(bits)
            if moved.dtype != bits.dtype:  # `type` casts integers too
                moved = bits.to(moved.device)
            return moved.view(tensor.dtype)

        return super()._apply(apply, recurse)


def _cast(x: Tensor) -> Tensor:
    """As autocast would for torch's product. Weights need no cast."""
    dtype = _private.autocast_dtype("cpu" if x.is_cpu else x.device.type)
    return x if dtype is None else x.to(dtype)


class Linear(Product):
    def forward(self, input: Tensor) -> Tensor:
        return _project(self, input)


@outside_modes
def _project(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    if not module._plait_takes(x, weight):
        return module._plait_original.forward(module, x)  # type: ignore[no-any-return]
    scales = module._plait_scales("weight", weight)
    if module.plait_split is not None:
        return module.plait_split.project(_cast(x), module, scales)  # type: ignore[no-any-return]
    return linear(_cast(x), weight, module.bias, scales=scales)


class GroupedLinear(Product):
    """DeepSeek-V4's block-diagonal projection, of x [..., groups, K]."""

    def forward(self: Any, x: Tensor) -> Any:
        if not self._plait_takes(x, self.weight):
            return self._plait_original.forward(self, x)
        return _project_groups(x, self.weight, self._plait_scales("weight", self.weight))

    def _plait_compare(self) -> None:
        weight = probes.normal(6, probes.WIDTH, seed=6)
        members = {"weight": weight, "bias": None, "n_groups": 2}
        probe = probes.stand_in(self, self._plait_original, **members)
        x = probes.tokens(2, probes.WIDTH)
        probes.require_same(probe.forward, lambda x: _project_groups(x, weight, None), x)
        if self.bias is not None:
            raise ValueError("it has a bias")


def _project_groups(x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    groups = x.shape[-2]
    each = torch.arange(groups, device=x.device).expand(x.shape[:-1])
    if scales is not None:
        scales = scales.unflatten(0, (groups, -1))
    return grouped_linear(_cast(x), weight.unflatten(0, (groups, -1)), each, scales=scales)


def _weigh(each: Tensor, weights: Tensor) -> Tensor:
    """Adds up each token's experts, in the router's order."""
    if 0 < each.shape[1] <= _core.MAX_STREAMS:
        return mhc_mix(each, weights)
    return ordered_sum(each.float() * weights.unsqueeze(-1), 1)


class Experts(Product):
    """Those that follow transformers' interface for experts, with a gate and no bias."""

    plait_weights = ("gate_up_proj", "down_proj")

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        gate_up, down = self.gate_up_proj, self.down_proj
        if not self._plait_takes(hidden_states, gate_up):
            return self._plait_original.forward(self, hidden_states, top_k_index, top_k_weights)
        # Their number for none is the count of experts.
        experts = top_k_index.masked_fill(top_k_index == len(gate_up), -1)
        x = _cast(hidden_states).unsqueeze(1)
        both = grouped_linear(
            x, gate_up, experts, scales=self._plait_scales("gate_up_proj", gate_up)
        )
        with SameBits():
            gated = self._apply_gate(both.flatten(0, 1))
        gated = gated.unflatten(0, experts.shape)
        scales, split = self._plait_scales("down_proj", down), self.plait_split
        if split is None:
            total = _weigh(grouped_linear(gated, down, experts, scales=scales), top_k_weights)
        else:
            place = {"block": split.block, "part": split.part}
            total = split.ranks.add_up(
                grouped_linear(
                    gated, down, experts, scales=scales, out_dtype=torch.float32, **place
                ),
                lambda each, tokens: _weigh(each.to(gated.dtype), top_k_weights[tokens]),
            )
        return total.to(hidden_states.dtype)

    def _plait_compare(self: Any) -> None:
        unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
        if not self.has_gate or any(getattr(self, name, False) for name in unusual):
            raise ValueError("its experts are of another kind")
