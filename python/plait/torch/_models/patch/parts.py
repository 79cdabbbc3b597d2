"""The patched modules inside a sublayer. Off the CPU each runs as it did, unless quantised."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from plait import _core
from plait.torch import _private
from plait.torch._models.patch import probes
from plait.torch._models.patch.classes import Patched
from plait.torch._models.patch.families import eps_of
from plait.torch._models.patch.ranks import Split
from plait.torch._models.patch.same_bits import SameBits, is_ours, ordered_sum, outside_modes
from plait.torch._operators import grouped_linear, linear, mhc_mix, rms_norm

# After a quantised weight's name, that of its scales, as transformers has it.
SCALES = "_scale_inv"


class Part(Patched):
    """One whose numbers are not ours stays with torch, and `left_to_torch` says so."""

    def _plait_differs(self, error: Exception) -> None:
        pass


class WithSameBits(Part):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with SameBits():
            return self._plait_original.forward(self, *args, **kwargs)


class Norm(Part):
    """An RMS norm, with a weight or without."""

    _plait_keeps_dtype = True  # whatever its weight's
    _plait_has_weight = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return _normalise(self, args[0])
        return self._plait_original.forward(self, *args, **kwargs)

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
    has_usual_weight = weight is None or (is_ours(weight) and weight.shape == x.shape[-1:])
    if not (is_ours(x) and has_usual_weight and norm._plait_is_checked()):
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
    _plait_returns_fp32 = False  # unless autocast asks for another type

    def forward(self, input: Tensor) -> Tensor:
        return _project(self, input)

    def _plait_compare(self) -> None:
        _require_linear(self._plait_original.forward)


@functools.cache
def _require_linear(forward: Any) -> None:
    weight, bias = probes.normal(6, probes.WIDTH, seed=6), probes.normal(6, seed=7)
    probe = probes.stand_in(nn.Module(), nn.Linear, weight=weight, bias=bias)
    x = probes.tokens(probes.WIDTH)
    probes.require_same(lambda x: forward(probe, x), lambda x: linear(x, weight, bias), x)


@outside_modes
def _project(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    if not module._plait_takes(x, weight):
        return module._plait_original.forward(module, x)  # type: ignore[no-any-return]
    scales = module._plait_scales("weight", weight)
    is_wide = module._plait_returns_fp32 and _private.autocast_dtype("cpu") is None
    out_dtype = torch.float32 if is_wide else None
    if module.plait_split is not None:
        return module.plait_split.project(_cast(x), module, scales=scales, out_dtype=out_dtype)  # type: ignore[no-any-return]
    return linear(_cast(x), weight, module.bias, scales=scales, out_dtype=out_dtype)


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
        if not self._plait_takes(hidden_states, self.gate_up_proj):
            return self._plait_original.forward(self, hidden_states, top_k_index, top_k_weights)
        return self._plait_run(hidden_states, top_k_index, top_k_weights)

    def _plait_run(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        gate_up, down = self.gate_up_proj, self.down_proj
        # transformers marks an unused slot with the index `num_experts`; we use -1.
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
            total = split.add_up(
                grouped_linear(
                    gated, down, experts, scales=scales, out_dtype=torch.float32, **place
                ),
                lambda each, tokens: _weigh(each.to(gated.dtype), top_k_weights[tokens]),
            )
        return total.to(hidden_states.dtype)

    def _plait_compare(self: Any) -> None:
        count, inner, width = len(self.gate_up_proj), 12, probes.WIDTH
        sizes = {"hidden_dim": width, "hidden_size": width, "intermediate_dim": inner}
        probe = self._plait_stand_in(
            gate_up_proj=probes.normal(count, 2 * inner, width, seed=6),
            down_proj=probes.normal(count, width, inner, seed=7),
            plait_split=None,
            **dict.fromkeys(name + SCALES for name in self.plait_weights),
            **{name: each for name, each in self.named_children() if not list(each.parameters())},
            **sizes,
        )
        chosen, weights = torch.arange(8).view(4, 2) % count, probes.normal(4, 2, seed=8)
        probes.require_same(
            lambda x: self._plait_original.forward(probe, x[0], chosen, weights)[None],
            lambda x: probe._plait_run(x[0], chosen, weights)[None],
            probes.tokens(width),
        )
