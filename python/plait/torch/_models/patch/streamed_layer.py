"""An ordinary decoder layer, with a hyper-connection in place of each residual connection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait.torch import _private
from plait.torch._models.hyper_connection import HyperConnection, Streams, expand_streams
from plait.torch._models.patch import probes, sublayers, watchers
from plait.torch._models.patch.classes import Patched


class Names(NamedTuple):
    attention_norm: str
    attention: str
    mlp_norm: str


_KNOWN_NAMES = (
    Names("input_layernorm", "self_attn", "post_attention_layernorm"),
    Names("ln_1", "attn", "ln_2"),
)
# A layer's result carries the next layer's first pre under this name, which it has done for it.
_EARLY_PRE = "plait_early_pre"


def names_of(layer: nn.Module) -> Names:
    for names in _KNOWN_NAMES:
        if all(hasattr(layer, name) for name in (*names, "mlp")):
            return names
    children = ", ".join(dict(layer.named_children()))
    raise ValueError(f"its layers have {children}; expected two norms, an attention and an mlp")


class Fp32Connection(HyperConnection):
    """It stays in fp32 when the model is cast, as bf16 would round its small updates away."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def apply(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype.itemsize >= 4 else tensor.to(moved.device)

        return super()._apply(apply, recurse)


class StreamedLayer(Patched):
    """Takes an embedding [B, T, D] or streams [B, T, n, D], and returns streams."""

    streams_place: tuple[nn.ModuleList, int]  # in a tuple, so that the list is no child of ours
    _plait_convention: sublayers.Convention
    _plait_names: Names

    def _plait_check(self) -> None:
        """It has no other forward to fall back on, so it raises."""
        self._plait_names = names_of(self)
        with probes.probing():
            self._plait_convention = sublayers.learn_any(self._plait_learn)
        self._plait_checked = self._plait_original.forward

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        convention, names, x = self._plait_convention, self._plait_names, hidden_states
        if convention.is_renamed(kwargs):
            kwargs["cache"] = kwargs.pop("past_key_values")
        named, others = convention.bind(args, kwargs)
        if named.get(sublayers.ENCODER_STATES) is not None:
            raise ValueError(
                f"{sublayers.ENCODER_STATES} was given, but streams rule out cross-attention"
            )
        attended: Any = None

        def attend(u: Tensor) -> Any:
            nonlocal attended
            u = getattr(self, names.attention_norm)(u)
            attended = convention.attention.make(getattr(self, names.attention), u, named, others)
            return attended[0] if convention.returns_tuple else attended

        def feed(u: Tensor) -> Any:
            return convention.mlp.make(self.mlp, getattr(self, names.mlp_norm)(u), named, others)

        is_eager = not torch.compiler.is_compiling()
        early: Any
        receiver, early = vars(x).pop(_EARLY_PRE, (None, ())) if is_eager else (None, ())
        if receiver is self:
            u, post, comb = early
            streams = Streams(attend(u), x, post, comb)
        else:
            x = expand_streams(x, self.stream_count) if x.dim() == 3 else x
            streams = self.attn_connection(x, attend)
        streams = self.mlp_connection(streams, feed)

        if is_eager and (successor := self._plait_open_successor()) is not None:
            u, x, post, comb = successor.attn_connection(streams, lambda u: u)
            vars(x)[_EARLY_PRE] = successor, (u, post, comb)
        else:
            x = streams.tensor()
        extras = [None if index is None else attended[index] for index in convention.extras]
        return (x, *extras) if extras else x

    def _plait_open_successor(self) -> Any:
        """The next layer, if nothing could edit the streams or fetch its weights in between."""
        layers, index = self.streams_place
        if index + 1 >= len(layers) or layers[index] is not self or _private.has_global_hooks():
            return None
        is_open = all(
            isinstance(layer, StreamedLayer)
            and type(layer).forward is type(layer)._plait_forward
            and not watchers.has_user_hooks(layer)
            and not watchers.is_wrapped(layer)
            and not watchers.is_checkpointing(layer)
            for layer in (self, layers[index + 1])
        )
        return layers[index + 1] if is_open else None

    def _plait_learn(self, extras: int) -> sublayers.Convention:
        """With new connections, the streams' mean must be what the original layer gives."""
        names, forward = self._plait_names, self._plait_original.forward
        members: dict[str, Any] = {
            name: nn.Identity()
            for name, child in self.named_children()
            if isinstance(child, nn.Dropout) and child.p == 0
        }
        members |= {
            names.attention_norm: probes.function(11),
            names.attention: sublayers.Recorder(probes.function(12), extras),
            names.mlp_norm: probes.function(13),
            "mlp": sublayers.Recorder(probes.function(14)),
        }
        with torch.random.fork_rng([]):
            for name in ("attn_connection", "mlp_connection"):
                members[name] = HyperConnection(probes.WIDTH, 2, dtype=torch.float32)
        probe = self._plait_stand_in(
            _plait_names=names, stream_count=2, streams_place=((), 0), **members
        )
        x = probes.tokens(probes.WIDTH)
        convention = vars(probe)["_plait_convention"] = sublayers.learn(
            forward, probe, x, names.attention
        )
        first = (lambda results: results[0]) if convention.extras else (lambda result: result)
        probes.require_same(
            lambda x: first(forward(probe, x, **dict.fromkeys(convention.defaults))),
            lambda x: first(StreamedLayer.forward(probe, x)).mean(-2),
            x,
        )
        return convention
