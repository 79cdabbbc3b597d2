"""An ordinary decoder layer, with a hyper-connection in place of each residual connection."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait.torch._models.hyper_connection import HyperConnection, expand_streams
from plait.torch._models.patch import probes, sublayers


class Names(NamedTuple):
    attention_norm: str
    attention: str
    mlp_norm: str


_KNOWN_NAMES = (
    Names("input_layernorm", "self_attn", "post_attention_layernorm"),
    Names("ln_1", "attn", "ln_2"),
)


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


class StreamedLayer(sublayers.LearnedLayer):
    """Takes an embedding [B, T, D] or streams [B, T, n, D], and returns streams."""

    _plait_names: Names

    def _plait_differs(self, error: Exception) -> None:
        raise error  # as it has no other forward to fall back on

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._plait_run(hidden_states, args, kwargs)

    def _plait_run(self: Any, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        convention, names = self._plait_convention, self._plait_names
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
            return convention.output_of(attended)

        def feed(u: Tensor) -> Any:
            return convention.mlp.make(self.mlp, getattr(self, names.mlp_norm)(u), named, others)

        x = expand_streams(x, self.stream_count) if x.dim() == 3 else x
        streams = self.mlp_connection(self.attn_connection(x, attend), feed)
        return convention.results_of(streams.tensor(), attended)

    def _plait_compare(self) -> None:
        """With new connections, the streams' mean must be what the original layer gives."""
        names = self._plait_names = names_of(self)
        members: dict[str, Any] = {
            name: nn.Identity()
            for name, child in self.named_children()
            if isinstance(child, nn.Dropout) and child.p == 0
        }
        members |= {names.attention_norm: probes.function(11), names.mlp_norm: probes.function(12)}
        members |= {"_plait_names": names, "stream_count": 2}
        with torch.random.fork_rng([]):
            for name in ("attn_connection", "mlp_connection"):
                members[name] = HyperConnection(probes.WIDTH, 2, dtype=torch.float32)
        x = probes.tokens(probes.WIDTH)
        self._plait_learn(x, names.attention, members, collapse=lambda x: x.mean(-2))
