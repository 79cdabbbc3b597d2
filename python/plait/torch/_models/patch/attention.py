"""Runs Plait's attention in place of transformers' "eager" and "sdpa" functions.

A model's code tests the name of its attention implementation, so the name must stay. Instead, we
stand behind transformers' lookup of that name, and take only the calls of patched modules.
"""

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from plait.torch import _private
from plait.torch._models.patch import probes, watchers
from plait.torch._models.patch.families import EXACT_FAMILIES
from plait.torch._models.patch.parts import Part, WithSameBits
from plait.torch._models.patch.same_bits import is_ours
from plait.torch._operators import attention

# Arguments that reach the function, but say nothing that the mask does not. A function that reads
# one fails the comparison. Any other argument sends the call to transformers.
_IGNORED = frozenset(
    {"position_ids", "cache_position", "use_cache", "sliding_window", "indices", "seq_idx"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "input_ids"}
    | {"token_type_ids", "mm_token_type_ids", "labels", "shift_labels", "num_items_in_batch"}
    | {"logits_to_keep", "return_dict", "output_hidden_states", "output_router_logits"}
)
_READ = frozenset({"scaling", "is_causal", "s_aux", "dropout", "output_attentions"})


class Attention(Part):
    """Its forward stays transformers' own. It knows which of their functions ours can replace."""

    _plait_eager: Any = None
    _plait_sdpa: Any = None
    _plait_has_sinks = False

    def _plait_compare(self) -> None:
        scope = inspect.unwrap(self._plait_original.forward).__globals__
        eager, sdpa = scope.get("eager_attention_forward"), _functions()["sdpa"]
        self._plait_has_sinks = isinstance(getattr(self, "sinks", None), Tensor)
        with contextlib.suppress(Exception):  # whatever a function that we do not know may raise
            self._plait_eager = self._plait_require_same(eager, is_sdpa=False)
        with contextlib.suppress(Exception):
            self._plait_sdpa = self._plait_require_same(sdpa, is_sdpa=True)
        if self._plait_eager is None and self._plait_sdpa is None:
            raise ValueError("it attends in another way")

    def _plait_require_same(self, theirs: Any, is_sdpa: bool) -> Any:
        groups = 2 if hasattr(self, "num_key_value_groups") else 1
        sinks = probes.normal(2 * groups, seed=2) if self._plait_has_sinks else None
        members = dict.fromkeys(name for name, _ in self.named_parameters(recurse=False))
        members |= dict.fromkeys(name for name, _ in self.named_buffers(recurse=False))
        probe = self._plait_stand_in(**members | {"num_key_value_groups": groups, "sinks": sinks})
        q = 8 * probes.normal(1, 2 * groups, 4, probes.WIDTH)  # large enough to show a cap
        k, v = (probes.normal(1, 2, 4, probes.WIDTH, seed=seed) for seed in (3, 4))
        options = {"scaling": 0.7, "s_aux": sinks} | dict.fromkeys(_IGNORED, object())
        for mask in (None, probes.normal(1, 1, 4, 4, seed=5)):
            expected = theirs(probe, q, k, v, mask, dropout=0.0, **options)[0]
            if not torch.allclose(
                _attend(probe, q, k, v, mask, is_sdpa, options), expected, 0, 1e-4
            ):
                raise ValueError("its numbers differ")
        return theirs


class GatedAttention(Attention, WithSameBits):
    """Hy4's, which applies a sigmoid in its own forward."""


def is_on(module: nn.Module) -> bool:
    return isinstance(module, Attention)


@functools.cache
def _functions() -> Any:
    """transformers' table of attention functions, whose lookup now leads to `_switch`."""
    functions = importlib.import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
    look_up = functions.get_interface

    def get_interface(*args: Any, **kwargs: Any) -> Any:
        theirs = look_up(*args, **kwargs)
        return None if theirs is None else functools.partial(_switch, theirs)

    functions.get_interface = get_interface
    return functions


def _switch(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    options = dict(kwargs)
    operands = args if len(args) != 4 else (*args, options.pop("attention_mask", None))
    if len(operands) != 5 or not _is_for_us(theirs, operands, options):
        return theirs(*args, **kwargs)
    module, q, k, v, mask = operands
    is_sdpa = theirs is module._plait_sdpa
    out = _attend(module, q, k, v, mask, is_sdpa, options)
    if not is_sdpa and watchers.has_user_hooks(module):  # which may read the attention's weights
        expected, weights = theirs(*args, **kwargs)
    else:
        expected, weights = None, None
    if mask is not None and mask.is_floating_point() and not module._plait_has_sinks:
        # Where padding hides every key, ours gives zeros, and theirs the mean of all the values.
        is_blind = (mask.amax(-1) <= torch.finfo(mask.dtype).min).transpose(1, 2).unsqueeze(-1)
        if torch.compiler.is_compiling() or is_blind.any():
            expected = theirs(*args, **kwargs)[0] if expected is None else expected
            out = torch.where(is_blind, expected.to(out.dtype), out)
    return out, weights


def _is_for_us(theirs: Any, operands: Any, options: dict[str, Any]) -> bool:
    module, q, k, _, mask = operands
    if not (isinstance(module, Attention) and is_ours(q)):
        return False
    is_sdpa = theirs is module._plait_sdpa
    if not (is_sdpa or (theirs is module._plait_eager and options.get("scaling") is not None)):
        return False
    for name, value in options.items():
        if name not in _IGNORED and name not in _READ and value is not None:
            is_promised = getattr(module.config, "model_type", None) in EXACT_FAMILIES
            if is_promised and not torch.compiler.is_compiling():
                message = f"attention with the argument {name} is left to torch, and has its bits"
                warnings.warn(message, stacklevel=1)
            return False
    is_usual_mask = mask is None or (
        type(mask) is Tensor
        and (mask.dim(), mask.shape[-1]) == (4, k.shape[2])
        and (is_ours(mask) or (is_sdpa and mask.dtype == torch.bool))
    )
    return (
        is_usual_mask
        and not options.get("dropout")
        and not options.get("output_attentions", getattr(module.config, "output_attentions", False))
        and (options.get("s_aux") is not None) == module._plait_has_sinks
    )


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, is_sdpa: bool, options: dict[str, Any]
) -> Tensor:
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    causal = is_sdpa and mask is None and is_causal and q.shape[2] > 1
    if causal:  # sdpa's first query stands at the first key
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    dtype = _private.autocast_dtype("cpu") or q.dtype
    if not dtype == q.dtype == k.dtype == v.dtype:
        q, k, v = (each.to(dtype) for each in (q, k, v))
    sinks, scale = options.get("s_aux"), options.get("scaling")
    out = attention(q, k, v, mask, causal=causal, sinks=sinks, scale=scale)
    return out.transpose(1, 2).contiguous()
