"""The decoder layer of an mHC model. It fuses its attention's post with its MLP's pre."""

from typing import Any

import torch
from torch import Tensor

from plait.torch import _private
from plait.torch._models.patch import norms, probes, sublayers, watchers
from plait.torch._models.patch.connections import Connection, Entry
from plait.torch._models.patch.families import eps_of, origin_of
from plait.torch._operators import mhc_post
from plait.torch._operators.routes import has_kernels

# A post that is still to do: the sublayer's output, and its weights.
Pending = tuple[Tensor, Tensor, Tensor | None]


def _takes_fused_call(connection: Any, x: Tensor) -> bool:
    """A hook on the connection expects its usual input, so then the post must come first."""
    is_alone = watchers.runs_only(connection, Connection.forward, may_be_offloaded=True)
    return is_alone and connection._plait_can_run(x)


class Layer(sublayers.LearnedLayer):
    _plait_is_hy4: bool  # which has no comb, and casts its streams back to their type
    _plait_block_type: Any = None  # which GLM-5's convention depends on
    _plait_norm: norms.KnownNorm | None = None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (
            self._plait_is_checked()
            and has_kernels(hidden_states)
            and getattr(self, "block_type", None) == self._plait_block_type
            and not self._plait_convention.is_renamed(kwargs)
        ):
            return self._plait_run(hidden_states, args, kwargs)
        return self._plait_original.forward(self, hidden_states, *args, **kwargs)

    def _plait_run(self: Any, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        convention, dtype = self._plait_convention, x.dtype
        named, others = convention.bind(args, kwargs)

        entry = self._plait_enter(self.attn_hc, self.input_layernorm, x)
        attended = convention.attention.make(self.self_attn, entry.u, named, others)
        x, pending = self._plait_defer_post(convention.output_of(attended), entry, dtype)

        entry = self._plait_enter(self.ffn_hc, self.post_attention_layernorm, x, pending)
        y = convention.mlp.make(self.mlp, entry.u, named, others)
        x, pending = self._plait_defer_post(y, entry, dtype)

        if pending is not None:
            # The streams between the sublayers are ours alone, unless autograd or a hook has them.
            is_ours = not torch.is_grad_enabled() and _takes_fused_call(self.ffn_hc, x)
            out = x if is_ours and not torch.compiler.is_compiling() else None
            x = mhc_post(pending[0], x, pending[1], pending[2], out=out)
        return convention.results_of(x, attended)

    def _plait_defer_post(
        self, y: Tensor, entry: Entry, dtype: torch.dtype
    ) -> tuple[Tensor, Pending | None]:
        """The streams and the post to do. One that would change their type is done at once."""
        x, u, post, comb = entry
        y = y if y.shape == u.shape else y.expand_as(u)
        if not self._plait_is_hy4:
            mixed = _private.autocast_dtype(x.device.type) or dtype
            dtype = torch.promote_types(torch.promote_types(dtype, y.dtype), mixed)
        if dtype == x.dtype:
            return x, (y, post, comb)
        return mhc_post(y, x.float(), post, comb).to(dtype), None

    def _plait_enter(
        self, connection: Any, norm: Any, x: Tensor, pending: Pending | None = None
    ) -> Entry:
        """Does any pending post, then a pre and its norm."""
        if not _takes_fused_call(connection, x):
            if pending is not None:
                x = mhc_post(pending[0], x, pending[1], pending[2])
            post, *comb, u = connection(x)
            gates = x.shape[:-1]
            matrix = comb[0].expand(*gates, gates[-1]) if comb else None
            return Entry(x, norm(u), post.expand(gates), matrix)

        folds_norm = self._plait_norm is not None and self._plait_norm.can_fold(norm, x)
        options = {"norm_weight": norm.weight, "norm_eps": eps_of(norm)} if folds_norm else {}
        x, u, post, matrix = connection(x, plait_fused=(pending, options))
        return Entry(x, u if folds_norm else norm(u), post, matrix)

    def _plait_compare(self: Any) -> None:
        n, is_hy4 = 3, origin_of(self._plait_original) == ("hy4", "DecoderLayer")

        def connection(seed: int) -> Any:
            post, comb = probes.normal(1, 4, n, seed=seed), probes.normal(1, 4, n, n, seed=seed)
            weights = (post,) if is_hy4 else (post, comb)
            return lambda x: (*weights, probes.function(seed)(x.sum(2)))

        members = {
            "_plait_is_hy4": is_hy4,
            "attn_hc": connection(10),
            "input_layernorm": probes.function(11),
            "ffn_hc": connection(12),
            "post_attention_layernorm": probes.function(13),
        }
        self._plait_learn(probes.tokens(n, probes.WIDTH), "self_attn", members)
        self._plait_is_hy4 = is_hy4
        self._plait_norm = norms.recognise(self.input_layernorm)
        self._plait_block_type = getattr(self, "block_type", None)
