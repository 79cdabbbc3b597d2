"""The patched decoder layer."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from plait.torch._mhc import mhc_post
from plait.torch._patch import watchers
from plait.torch._patch.classes import Patched
from plait.torch._patch.connections import Connection, Entry
from plait.torch._patch.families import Family, eps_of, origin_of, unknown_words
from plait.torch._patch.relay import Relay


def _accepts_fused_call(connection: Any) -> bool:
    """A hook on the connection itself expects its usual input, so the post must come first."""
    return (
        isinstance(connection, Connection)
        and not watchers.has_hooks(connection)
        and (watchers.is_offloaded(connection) or not watchers.is_wrapped(connection))
    )


class Layer(Patched):
    _plait_family: Family
    _plait_positional: tuple[str, ...]
    _plait_norm_class: type | None

    def configure(self: Any, family: Family, frozen: bool) -> None:
        self._plait_family = family
        if words := unknown_words(self._plait_original.forward):
            warnings.warn(
                f"this transformers' {type(self).__name__}.forward uses {', '.join(words)}, which "
                "Plait does not know of: compare the patched model's outputs with the original's",
                stacklevel=3,
            )
        names = inspect.signature(self._plait_original.forward).parameters
        self._plait_positional = tuple(names)[2:-1]  # between hidden_states and **kwargs
        origin = origin_of(self.input_layernorm)
        is_known = origin is not None and origin.kind == "RMSNorm"
        self._plait_norm_class = type(self.input_layernorm) if is_known else None

    def forward(
        self: Any,
        hidden_states: Tensor,
        *args: Any,
        plait_relay: Relay | None = None,
        **kwargs: Any,
    ) -> Any:
        options = {**dict(zip(self._plait_positional[: len(args)], args, strict=True)), **kwargs}
        family = self._plait_family

        entry = plait_relay.take(self, hidden_states) if plait_relay else None
        if entry is None:
            entry = self._plait_enter(self.attn_hc, self.input_layernorm, hidden_states)
        y, extras = family.attend(self, entry.u, options)

        x, u, post, comb = self._plait_enter(
            self.ffn_hc, self.post_attention_layernorm, entry.x, (y, entry.post, entry.comb)
        )
        y = (
            self.mlp(u, input_ids=options.get("input_ids"))
            if family.routes_by_token_id
            else self.mlp(u)
        )

        # The streams between the two sublayers are ours alone, unless autograd or a hook has them.
        is_ours = not torch.is_grad_enabled() and _accepts_fused_call(self.ffn_hc)
        out = x if is_ours and not torch.compiler.is_compiling() else None
        successor: Any = plait_relay.successors.get(self) if plait_relay else None
        if plait_relay is None or successor is None:
            x = mhc_post(y, x, post, comb, out=out)
        else:
            entry = successor._plait_enter(
                successor.attn_hc, successor.input_layernorm, x, (y, post, comb), out
            )
            plait_relay.give(successor, entry)
            x = entry.x
        return (x, *extras) if extras else x

    def _plait_enter(
        self,
        connection: Any,
        norm: Any,
        x: Tensor,
        previous: tuple[Tensor, Tensor, Tensor | None] | None = None,
        out: Tensor | None = None,
    ) -> Entry:
        """Does the last sublayer's post, if given its (y, post, comb), then a pre and its norm."""
        if not _accepts_fused_call(connection):
            if previous is not None:
                x = mhc_post(previous[0], x, previous[1], previous[2], out=out)
            post, *comb, u = connection(x)
            return Entry(x, norm(u), post, comb[0] if comb else None)

        options: dict[str, Any] = {} if out is None else {"out": out}
        folds_norm = self._plait_can_fold(norm, x)
        if folds_norm:
            options |= {"norm_weight": norm.weight, "norm_eps": eps_of(norm)}
        x, u, post, matrix = connection(x, plait_fused=(previous, options))
        return Entry(x, u if folds_norm else norm(u), post, matrix)

    def _plait_can_fold(self: Any, norm: Any, x: Tensor) -> bool:
        return (
            type(norm) is self._plait_norm_class
            and watchers.is_bare(norm)
            and (
                self._plait_family.norm_keeps_dtype or x.dtype in (norm.weight.dtype, torch.float32)
            )
        )
