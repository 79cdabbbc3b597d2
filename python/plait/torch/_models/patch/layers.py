"""The patched decoder layer."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plait.torch import _private
from plait.torch._models.patch import norms, probes, sublayers, watchers
from plait.torch._models.patch.classes import Patched
from plait.torch._models.patch.connections import Connection, Entry
from plait.torch._models.patch.families import eps_of
from plait.torch._operators import mhc_post
from plait.torch._operators.routes import has_kernels

# A post that is still to do: the sublayer's output, and its weights.
Pending = tuple[Tensor, Tensor, Tensor | None]


def _takes_fused_call(connection: Any, x: Tensor, may_be_offloaded: bool = True) -> bool:
    """A hook on the connection expects its usual input, so then the post must come first."""
    return watchers.runs_only(
        connection, Connection.forward, may_be_offloaded
    ) and connection._plait_can_run(x)


class Layer(Patched):
    _plait_convention: sublayers.Convention
    _plait_block_type: Any = None  # which GLM-5's convention depends on
    _plait_norm: norms.KnownNorm | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever sees a layer's arguments may use them again, in a loop of their own.
        if "plait_relay" in kwargs and not self._plait_is_open():
            kwargs = {name: value for name, value in kwargs.items() if name != "plait_relay"}
        return super().__call__(*args, **kwargs)

    def _plait_is_open(self) -> bool:
        """Sharding shows as hooks, and offloading as a wrapped forward."""
        return (
            type(self).forward is type(self)._plait_forward
            and self._plait_is_checked()
            and not watchers.has_user_hooks(self)
            and not watchers.is_wrapped(self)
            and not watchers.is_checkpointing(self)
        )

    def forward(
        self, hidden_states: Tensor, *args: Any, plait_relay: Any = None, **kwargs: Any
    ) -> Any:
        if (
            self._plait_is_checked()
            and has_kernels(hidden_states)
            and getattr(self, "block_type", None) == self._plait_block_type
            and not self._plait_convention.is_renamed(kwargs)
        ):
            return self._plait_run(hidden_states, args, kwargs, plait_relay)
        return self._plait_original.forward(self, hidden_states, *args, **kwargs)

    def _plait_run(self: Any, x: Tensor, args: Any, kwargs: dict[str, Any], relay: Any) -> Any:
        convention, dtype = self._plait_convention, x.dtype
        named, others = convention.bind(args, kwargs)

        if relay is not None:
            x = relay.enter(x)
        tokens = None if relay is None else relay.own_tokens
        attend, feed = convention.attention.make, convention.mlp.make
        if tokens is not None:
            attend, feed = partial(tokens.call, attend), partial(tokens.call, feed)

        entry = None if relay is None else relay.take(self, x)
        if entry is None:
            entry = self._plait_enter(self.attn_hc, self.input_layernorm, x)
        attended = attend(self.self_attn, entry.u, named, others)
        y = attended[0] if convention.returns_tuple else attended
        x, pending = self._plait_defer_post(y, entry, dtype)

        entry = self._plait_enter(self.ffn_hc, self.post_attention_layernorm, x, pending)
        y = feed(self.mlp, entry.u, named, others)
        x, pending = self._plait_defer_post(y, entry, dtype)

        # The streams between the two sublayers are ours alone, unless autograd or a hook has them.
        is_ours = not torch.is_grad_enabled() and _takes_fused_call(self.ffn_hc, x)
        out = x if is_ours and not torch.compiler.is_compiling() else None
        successor = None if relay is None else relay.successors.get(self)
        if pending is None:
            pass
        elif (
            successor is not None
            and successor._plait_is_open()
            and successor._plait_can_enter_early(x)
        ):
            entry = successor._plait_enter(
                successor.attn_hc, successor.input_layernorm, x, pending, out
            )
            relay.give(successor, entry)
            x = entry.x
        else:
            x = mhc_post(pending[0], x, pending[1], pending[2], out=out)
        if tokens is not None and successor is None:
            x = tokens.gather(x)
        extras = [None if index is None else attended[index] for index in convention.extras]
        return (x, *extras) if extras else x

    def _plait_can_enter_early(self: Any, x: Tensor) -> bool:
        """Nothing but our own code may run before the layer is called."""
        norm = self._plait_norm
        return (
            _takes_fused_call(self.attn_hc, x, may_be_offloaded=False)
            and norm is not None
            and watchers.runs_only(self.input_layernorm, norm.forward)
        )

    def _plait_defer_post(
        self, y: Tensor, entry: Entry, dtype: torch.dtype
    ) -> tuple[Tensor, Pending | None]:
        """The streams and the post to do. One that would change their type is done at once."""
        x, u, post, comb = entry
        y = y if y.shape == u.shape else y.expand_as(u)
        if self._plait_family.promotes:
            mixed = _private.autocast_dtype(x.device.type) or dtype
            dtype = torch.promote_types(torch.promote_types(dtype, y.dtype), mixed)
        if dtype == x.dtype:
            return x, (y, post, comb)
        return mhc_post(y, x.float(), post, comb).to(dtype), None

    def _plait_enter(
        self,
        connection: Any,
        norm: Any,
        x: Tensor,
        pending: Pending | None = None,
        out: Tensor | None = None,
    ) -> Entry:
        """Does any pending post, then a pre and its norm."""
        if not _takes_fused_call(connection, x):
            if pending is not None:
                x = mhc_post(pending[0], x, pending[1], pending[2], out=out)
            post, *comb, u = connection(x)
            gates = x.shape[:-1]
            matrix = comb[0].expand(*gates, gates[-1]) if comb else None
            return Entry(x, norm(u), post.expand(gates), matrix)

        options: dict[str, Any] = {} if out is None else {"out": out}
        folds_norm = self._plait_norm is not None and self._plait_norm.can_fold(norm, x)
        if folds_norm:
            options |= {"norm_weight": norm.weight, "norm_eps": eps_of(norm)}
        x, u, post, matrix = connection(x, plait_fused=(pending, options))
        return Entry(x, u if folds_norm else norm(u), post, matrix)

    def _plait_compare(self: Any) -> None:
        with probes.probing():
            self._plait_convention = sublayers.learn_any(self._plait_learn)
            self._plait_norm = norms.recognise(self.input_layernorm)
        self._plait_block_type = getattr(self, "block_type", None)

    def _plait_learn(self, extras: int) -> sublayers.Convention:
        """Every part of the layer is replaced by another small function, so their order shows."""
        forward, n, function = self._plait_original.forward, 3, probes.function

        def connection(seed: int) -> Any:
            post, comb = probes.normal(1, 4, n, seed=seed), probes.normal(1, 4, n, n, seed=seed)
            weights = (post,) if self._plait_family.variant == "hy4" else (post, comb)
            return lambda x: (*weights, function(seed)(x.sum(2)))

        probe = self._plait_stand_in(
            attn_hc=connection(10),
            input_layernorm=function(11),
            self_attn=sublayers.Recorder(function(12), extras),
            ffn_hc=connection(13),
            post_attention_layernorm=function(14),
            mlp=sublayers.Recorder(function(15)),
        )
        x = probes.tokens(n, probes.WIDTH)
        convention = vars(probe)["_plait_convention"] = sublayers.learn(forward, probe, x)
        first = (lambda results: results[0]) if convention.extras else (lambda result: result)
        probes.require_same(
            lambda x: first(forward(probe, x)),
            lambda x: first(probe._plait_run(x, (), {}, None)),
            x,
        )
        return convention


def is_ours(layer: nn.Module) -> bool:
    """Whether we are the first to see its arguments."""
    return type(layer).__call__ is Layer.__call__
