"""Qwen4's gated residual, and the decoder layer around it."""

from typing import Any

import torch
from torch import Tensor, nn

from plait.torch import _private
from plait.torch._models.patch import probes, sublayers, watchers
from plait.torch._models.patch.classes import Patched
from plait.torch._models.patch.families import origin_of
from plait.torch._models.patch.same_bits import is_ours
from plait.torch._operators import activation, gated_mix, linear, mhc_post, stream_norm


def _project(module: Any, x: Tensor) -> Tensor:
    """An adapter, a hook or a quantised weight needs the module's own call."""
    if watchers.runs_only(module, nn.Linear.forward) and is_ours(weight := module.weight):
        dtype = _private.autocast_dtype("cpu")
        return linear(x if dtype is None else x.to(dtype), weight, module.bias)
    return module(x)  # type: ignore[no-any-return]


class GatedResidual(Patched):
    _plait_norm_forward: Any = None  # hc_norm's, as it was checked

    def forward(self: Any, hyper_input: Tensor) -> Any:
        norm = self.hc_norm
        if (
            self._plait_is_checked()
            and is_ours(hyper_input)
            and hyper_input.shape[-1:] == (self.hc_count * self.hidden_size,)
            and watchers.runs_only(norm, self._plait_norm_forward)
            and is_ours(norm.weight)
            and norm.group_size == self.hidden_size
        ):
            return self._plait_run(hyper_input)
        return self._plait_original.forward(self, hyper_input)

    def _plait_run(self: Any, x: Tensor) -> Any:
        n, norm = self.hc_count, self.hc_norm
        z = stream_norm(
            x.view(*x.shape[:-1], n, self.hidden_size), norm.weight.view(n, -1), eps=norm.eps
        )
        flat = z.view_as(x)
        hidden = activation(_project(self.input_mix_weight_down, flat) / n, "silu")
        logits = _project(self.input_mix_weight_up, hidden).view_as(z)
        u = gated_mix(z, logits if logits.dtype == z.dtype else logits.to(z.dtype))
        if (inject := self.block_inject_weight) is None:
            return u
        return u, x, 2 * activation(_project(inject, flat) / n, "sigmoid")

    def _plait_compare(self: Any) -> None:
        if origin_of(type(self.hc_norm)) != ("qwen4", "RMSNorm"):
            return  # the user's own, so `forward` leaves it to torch
        n, width, rank = 3, probes.WIDTH, 5

        def product(rows: int, columns: int, seed: int) -> Any:
            return lambda x: x @ probes.normal(rows, columns, seed=seed)

        norm_class, weight = type(self.hc_norm), probes.normal(n * width, seed=2)
        norm = probes.stand_in(self.hc_norm, norm_class, weight=weight, group_size=width, eps=0.2)
        has_post = self.block_inject_weight is not None
        probe = self._plait_stand_in(
            hc_count=n,
            hidden_size=width,
            hc_norm=norm,
            input_mix_weight_down=product(n * width, rank, 3),
            input_mix_weight_up=product(rank, n * width, 4),
            block_inject_weight=product(n * width, n, 5) if has_post else None,
        )
        x = probes.tokens(n * width)
        probes.require_same(lambda x: self._plait_original.forward(probe, x), probe._plait_run, x)
        self._plait_norm_forward = norm_class.forward


def _post(y: Tensor, x: Tensor, post: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.promote_types(y.dtype, post.dtype)))
    return mhc_post(y, x.unflatten(-1, (post.shape[-1], -1)), post, None).flatten(-2)


class GatedLayer(sublayers.LearnedLayer):
    """Adds each sublayer's output in one pass. A layer with Exp's own embeddings stays as it is."""

    _plait_layer_type: Any = None
    _plait_attention_name: str

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (
            self._plait_is_checked()
            and is_ours(hidden_states)
            and self.layer_type == self._plait_layer_type
            and getattr(self, "ple", None) is None
            and not self._plait_convention.is_renamed(kwargs)
        ):
            return self._plait_run(hidden_states, args, kwargs)
        return self._plait_original.forward(self, hidden_states, *args, **kwargs)

    def _plait_run(self: Any, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        convention = self._plait_convention
        named, others = convention.bind(args, kwargs)
        u, x, post = self.attn_hyper_connection(x)
        y = convention.attention.make(getattr(self, self._plait_attention_name), u, named, others)
        u, x, post = self.mlp_hyper_connection(_post(convention.output_of(y), x, post))
        return _post(convention.mlp.make(self.mlp, u, named, others), x, post)

    def _plait_compare(self: Any) -> None:
        n, name = 3, "linear_attn" if hasattr(self, "linear_attn") else "self_attn"

        def connection(seed: int) -> Any:
            mix, post = probes.function(seed), probes.normal(1, 4, n, seed=seed)
            return lambda x: (mix(x.unflatten(-1, (n, -1)).sum(2)), x, post)

        members = {
            "_plait_attention_name": name,
            "ple": None,
            "attn_hyper_connection": connection(10),
            "mlp_hyper_connection": connection(11),
        }
        self._plait_learn(probes.tokens(n * probes.WIDTH), name, members)
        self._plait_attention_name, self._plait_layer_type = name, self.layer_type
