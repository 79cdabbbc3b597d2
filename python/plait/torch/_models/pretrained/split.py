"""Decides which part of each weight this rank holds, and tells the modules.

MLPs and experts are cut by their inner features, and attention by heads, so that each ends in one
sum between the ranks. Cuts of K fall between `linear`'s slices, which keeps its bits. Any other
large product is cut by its outputs, which are gathered. The rest is held by every rank.
"""

import copy
import functools
from typing import Any, NamedTuple

from torch import Tensor, nn

from plait._group import RUN, Group
from plait.torch._models.patch import attention, parts
from plait.torch._models.patch.families import origin_of
from plait.torch._models.patch.ranks import Split
from plait.torch._operators import all_gather

# A smaller product takes less time than gathering its result does, on one host and on several.
_LEAST_GATHERED_WEIGHTS = (1 << 20, 1 << 24)


class Cut(NamedTuple):
    axis: int  # from the end
    kept: tuple[slice, ...]


def _are_linears(module: nn.Module, *names: str) -> bool:
    return all(isinstance(getattr(module, name, None), parts.Linear) for name in names)


def _weights_besides(module: nn.Module, *children: str) -> dict[str, Tensor]:
    weights = module.named_parameters()
    return {name: each for name, each in weights if name.split(".")[0] not in children}


def _gather_heads(group: Group, _attention: nn.Module, _args: Any, result: Any) -> Any:
    """A hook on attention, whose second result is None or maps [batch, heads, queries, keys]."""
    if result[1] is None:
        return None
    return result[0], all_gather(result[1].transpose(0, 1), group).transpose(0, 1), *result[2:]


class _Planner:
    def __init__(self, model: Any, group: Group) -> None:
        self.cuts: dict[int, Cut] = {}  # by the id of the parameter
        self._group = group
        self._plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None) or {}
        for module in model.modules():
            is_grouped = isinstance(getattr(module, "o_a_proj", None), parts.GroupedLinear)
            if isinstance(module, parts.Experts):
                self._cut_experts(module)
            elif is_grouped and origin_of(type(module)) is not None:
                self._cut_grouped_attention(module)
            elif attention.is_on(module):
                self._cut_attention(module)
            else:
                self._cut_mlp(module)
        embedding = model.get_input_embeddings().weight
        for module in model.modules():
            if isinstance(module, parts.Linear) and module.plait_split is None:
                self._gather(module, is_tied=module.weight is embedding)

    def _cut_outputs(self, module: Any, own: slice, features: Any = "outputs") -> None:
        module.plait_split = Split(self._group, features)
        self.cuts[id(module.weight)] = Cut(-2, (own,))
        if module.bias is not None:
            self.cuts[id(module.bias)] = Cut(-1, (own,))
        if features == "outputs":
            module.out_features = own.stop - own.start

    def _cut_inputs(self, module: Any, weight: Tensor) -> None:
        own = self._group.columns(weight.shape[-1])
        module.plait_split = Split(self._group, "inputs", (own.start, weight.shape[-1]))
        self.cuts[id(weight)] = Cut(-1, (own,))
        if isinstance(module, nn.Linear):
            module.in_features = own.stop - own.start

    def _gather(self, module: Any, is_tied: bool) -> None:
        is_large = module.weight.numel() >= _LEAST_GATHERED_WEIGHTS[self._group.hosts > 1]
        if is_large and module.out_features % self._group.size == 0:
            self._cut_outputs(module, self._group.share(module.out_features), "gathered")
            if is_tied:
                del self.cuts[id(module.weight)]

    def _has_a_run_for_each(self, features: int) -> bool:
        return features > RUN * (self._group.size - 1)

    def _cut_mlp(self, mlp: Any) -> None:
        names = ("gate_proj", "up_proj", "down_proj")
        if not _are_linears(mlp, *names) or _weights_besides(mlp, *names):
            return
        # Another kind of MLP may do more between its products than apply a function to each value.
        is_plain = "rowwise" in (self._plan[key] for key in self._plan if key.endswith("down_proj"))
        inner = mlp.down_proj.in_features
        if (is_plain or origin_of(type(mlp))) and self._has_a_run_for_each(inner):
            own = self._group.columns(inner)
            self._cut_outputs(mlp.gate_proj, own)
            self._cut_outputs(mlp.up_proj, own)
            self._cut_inputs(mlp.down_proj, mlp.down_proj.weight)

    def _cut_experts(self, experts: Any) -> None:
        inner = experts.down_proj.shape[-1]
        if self._has_a_run_for_each(inner) and getattr(experts, "is_concatenated", True):
            own = self._group.columns(inner)
            up = slice(inner + own.start, inner + own.stop)
            self.cuts[id(experts.gate_up_proj)] = Cut(-2, (own, up))
            self._cut_inputs(experts, experts.down_proj)

    def _cut_attention(self, module: Any) -> None:
        names = ("q_proj", "k_proj", "v_proj", "o_proj")
        is_by_heads = self._plan.get("layers.*.self_attn.q_proj") == "colwise"
        if not is_by_heads or not _are_linears(module, *names) or not hasattr(module, "head_dim"):
            return
        size, width, features = self._group.size, module.head_dim, module.o_proj.in_features
        kv_heads = module.k_proj.out_features // width
        can_be_cut = (
            module.q_proj.out_features == features
            and module.v_proj.out_features == module.k_proj.out_features
            and features % (size * width) == features % (size * RUN) == 0
            and 0 in (kv_heads % size, size % kv_heads)
            and all(
                name.endswith("norm.weight") and each.shape == (width,)
                for name, each in _weights_besides(module, *names).items()
            )
        )
        if not can_be_cut:
            return
        # With fewer KV heads than ranks, several ranks hold the same one.
        first, count = self._group.rank * kv_heads // size, max(kv_heads // size, 1)
        self._cut_outputs(module.q_proj, self._group.share(features))
        for projection in (module.k_proj, module.v_proj):
            self._cut_outputs(projection, slice(first * width, (first + count) * width))
        self._cut_inputs(module.o_proj, module.o_proj.weight)
        module.num_key_value_groups = features // (size * width * count)
        module.register_forward_hook(functools.partial(_gather_heads, self._group), prepend=True)

    def _cut_grouped_attention(self, module: Any) -> None:
        """DeepSeek-V4's, whose one KV head every rank holds."""
        group, groups = self._group, module.o_a_proj.n_groups
        can_be_cut = (
            _are_linears(module, "q_b_proj", "o_b_proj")
            and groups % group.size == module.num_heads % group.size == 0
            and module.o_b_proj.in_features % (group.size * RUN) == 0
        )
        if not can_be_cut:
            return
        for projection in (module.q_b_proj, module.o_a_proj):
            self._cut_outputs(projection, group.share(projection.out_features))
        self._cut_inputs(module.o_b_proj, module.o_b_proj.weight)
        self.cuts[id(module.sinks)] = Cut(-1, (group.share(module.num_heads),))
        module.config = copy.copy(module.config)
        module.config.o_groups = module.o_a_proj.n_groups = groups // group.size
        module.num_heads = module.num_key_value_groups = module.num_heads // group.size
        module.register_forward_hook(functools.partial(_gather_heads, group), prepend=True)


def plan(model: Any, group: Group) -> dict[str, Cut]:
    """For a patched model that has no weights yet. Returns the cuts, by the state dict's names."""
    cuts, state = _Planner(model, group).cuts, model.state_dict(keep_vars=True)
    return {name: cuts[id(each)] for name, each in state.items() if id(each) in cuts}
