"""mHC for any model: a module to put around each sublayer, and the helpers at either end."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait import _core
from plait._arguments import whole_number
from plait._variant import Variant, epsilon_of, fields_of
from plait.torch import _private
from plait.torch._operators import mhc_head, mhc_post, mhc_post_pre, mhc_pre


class Streams(NamedTuple):
    """The streams after a sublayer, with its output not yet added.

    The next `HyperConnection` adds it in the same pass as its own pre.
    """

    y: Tensor
    x: Tensor
    post: Tensor
    comb: Tensor | None

    def tensor(self) -> Tensor:
        """Adds the sublayer's output now, and returns the streams [..., n, D]."""
        return mhc_post(*self)


def expand_streams(hidden: Tensor, streams: int = 4) -> Tensor:
    """Views an embedding [..., D] as `streams` equal streams [..., n, D], without copying it."""
    streams = whole_number("streams", streams, _core.MAX_STREAMS, 1)
    if not isinstance(hidden, Tensor):
        raise TypeError(f"hidden is of type {type(hidden).__name__}; expected a torch.Tensor")
    if hidden.dim() == 0:
        raise ValueError("hidden has shape []; expected [..., D]")
    return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], streams, hidden.shape[-1])


def collapse_streams(x: Tensor | Streams) -> Tensor:
    """Returns the mean of the streams, [..., D]."""
    return mhc_head(x.tensor() if isinstance(x, Streams) else x, None, None, None, variant="glm5")


def _is_loaded(parameter: Tensor) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


class HyperConnection(nn.Module):
    """Takes the place of one residual connection: `h + f(h)` becomes `connection(x, f)`.

    A network of new ones computes what the residual network does.

    Args:
        dim: The width D of each stream.
        streams: How many streams there are.
        variant: A variant's name, or a `Variant`.
        norm: Whether to RMS-normalise the sublayer's input in the same pass, with a learned weight.
        norm_eps: That norm's epsilon; by default the variant's rms_eps.
    """

    norm_weight: nn.Parameter | None
    _awaits_values = False  # it was made on the meta device, as `from_pretrained` makes it

    def __init__(
        self,
        dim: int,
        streams: int = 4,
        *,
        variant: str | Variant = "deepseek_v4",
        norm: bool = False,
        norm_eps: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dim = whole_number("dim", dim, least=1)
        streams = whole_number("streams", streams, _core.MAX_STREAMS, 1)
        fields_of(variant)  # raises for anything else
        self.variant = Variant.named(variant) if isinstance(variant, str) else variant
        if not 0 < 1 - self.variant.post_eps < self.variant.post_gain:
            raise ValueError(
                f"variant has post_gain {self.variant.post_gain} and post_eps "
                f"{self.variant.post_eps}, so post could not start at 1"
            )
        if norm_eps is not None and not norm:
            raise ValueError(f"norm_eps is {norm_eps}, but norm is False")
        self.dim, self.streams, self.norm_eps = dim, streams, epsilon_of(norm_eps)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        has_comb = self.variant.comb != "identity"
        rows = streams * (2 + streams if has_comb else 2)
        self.fn = parameter(rows, streams * dim)
        self.scale = parameter(3 if has_comb else 2)
        self.base = parameter(rows)
        self.register_parameter("norm_weight", parameter(dim) if norm else None)
        self.reset_parameters()
        self._awaits_values = self.fn.is_meta

    def reset_parameters(self) -> None:
        """Makes the connection a new one. Inside `from_pretrained`, it spares what was loaded."""
        self._initialise(lambda parameter: not (self._awaits_values and _is_loaded(parameter)))

    def __setattr__(self, name: str, value: Any) -> None:
        # transformers says so of every module after loading, though it knows only torch's own.
        if name == "_is_hf_initialized" and self._awaits_values and not self.fn.is_meta:
            # The model's own `_init_weights` may have written to a parameter.
            self._initialise(lambda each: not _is_loaded(each) and not _private.was_written(each))
            self._awaits_values = False
        super().__setattr__(name, value)

    @torch.no_grad()
    def _initialise(self, is_wanted: Callable[[Tensor], bool]) -> None:
        """Equal streams stay equal if pre sums to 1, post is 1 and comb's columns sum to 1.

        pre is uneven, at random: were it even, all streams would get the same gradients for ever.
        """
        n, variant = self.streams, self.variant
        for parameter, value in ((self.fn, 0), (self.scale, 0.01), (self.norm_weight, 1)):
            if parameter is not None and is_wanted(parameter):
                parameter.fill_(value)
        if not is_wanted(self.base):
            return
        shares = torch.randn(n, device=self.base.device).softmax(0)
        self.base[:n] = (shares - variant.pre_eps).logit(1e-7)
        self.base[n : 2 * n] = -math.log(variant.post_gain / (1 - variant.post_eps) - 1)
        # Near the identity, so that differences between streams last, but not so near as to stall.
        self.base[2 * n :] = 0
        self.base[2 * n :: n + 1] = 4

    def forward(
        self, x: Tensor | Streams, sublayer: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Streams:
        """Calls `sublayer(u, *args, **kwargs)` on the mix u [..., D] of the streams."""
        params = (self.fn, self.scale, self.base)
        options: dict[str, Any] = {
            "variant": self.variant,
            "norm_weight": self.norm_weight,
            "norm_eps": self.norm_eps,
        }
        if isinstance(x, Streams):
            x, u, post, comb = mhc_post_pre(*x, *params, **options)
        else:
            u, post, comb = mhc_pre(x, *params, **options)
        y = sublayer(u, *args, **kwargs)
        if not isinstance(y, Tensor):
            raise TypeError(f"sublayer returned a {type(y).__name__}; expected one tensor")
        return Streams(y, x, post, comb)

    def extra_repr(self) -> str:
        return f"{self.dim}, streams={self.streams}, norm={self.norm_weight is not None}"


# So that pickled modules name the public path, and outlive any move of this file.
HyperConnection.__module__ = "plait.torch"
