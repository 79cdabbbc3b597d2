"""Watches a forward pass, to say which modules' arithmetic is still torch's."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from plait.torch import _private
from plait.torch._models.patch import same_bits

# torch's operators that move, compare or select values, or round once for each element, or add in
# the order of an index. No batch, number of threads or CPU changes their bits.
_EXACT = frozenset(
    """
    abs add alias amax amin arange as_strided bernoulli cat ceil clamp clamp_max clamp_min clone
    constant_pad_nd contiguous copy cummax cumsum detach div embedding empty empty_like
    empty_strided expand eye fill flip floor full full_like gather hardtanh index index_add
    index_copy index_put index_select lift_fresh masked_fill masked_scatter max maximum min minimum
    mul neg new_empty new_full new_ones new_zeros ones ones_like permute reciprocal relu repeat
    repeat_interleave roll round rsub scalar_tensor scatter scatter_add select sign slice sort split
    split_with_sizes squeeze stack sub t to_copy transpose tril triu unbind unfold unsafe_split
    unsafe_view unsqueeze view where zero zeros zeros_like
    """.split()  # noqa: SIM905
)


def left_to_torch(model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, str]:
    """The modules whose arithmetic is still torch's: the name of each, and of its class.

    It runs the model once, for inference, and lists each module whose own code calls an operator
    of torch's whose rounding may depend on the batch, the threads or the CPU.

    Args:
        model: On a split model, all the ranks call this together.
        args: With `kwargs`, the model's inputs. The default is a few tokens, so give images to
            learn of a vision tower, or a padded batch to learn of that.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    names = {id(module): name for name, module in model.named_modules()}
    left: set[int] = set()

    def see(operator: str, _args: Any, result: Any) -> None:
        library, _, name = operator.partition("::")
        results = result if isinstance(result, tuple | list) else [result]
        has_floats = any(isinstance(each, Tensor) and each.is_floating_point() for each in results)
        if has_floats and library != "plait" and name.split(".")[0].strip("_") not in _EXACT:
            left.update(_running_module(names))

    with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
        args = args if args or kwargs else (_example_for(model),)
        for module in model.modules():
            undo.callback(vars(module).update, training=module.training)
            module.training = False
        with _private.watch_operators(see):
            model(*args, **kwargs)
    return {name: type(each).__name__ for name, each in model.named_modules() if id(each) in left}


def _running_module(names: dict[int, str]) -> list[int]:
    """The id of the innermost one, from Python's stack. Hooks would change what a model fuses."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not same_bits.through_float64.__code__:
        if id(module := frame.f_locals.get("self")) in names:
            return [id(module)]
        frame = frame.f_back
    return []


def _example_for(model: nn.Module) -> Tensor:
    with_weights = (each for each in model.modules() if list(each.parameters(recurse=False)))
    first = next(with_weights, None)
    if hasattr(model, "get_input_embeddings"):
        first = model.get_input_embeddings()  # type: ignore[operator]
    weight: Any = getattr(first, "weight", None)
    if hasattr(first, "in_features") and not hasattr(model, "get_input_embeddings"):
        dtype = weight.dtype if weight.element_size() > 1 else torch.float32
        return torch.ones(2, first.in_features, dtype=dtype, device=weight.device)  # type: ignore[arg-type,union-attr]
    if not (isinstance(first, nn.Embedding) or hasattr(model, "get_input_embeddings")):
        raise ValueError(
            f"model is a {type(model).__name__}, whose input Plait cannot guess; pass one, as in "
            "left_to_torch(model, x)"
        )
    # Enough for each of DeepSeek-V4's compressors to take a step.
    rates = getattr(getattr(model, "config", None), "compress_rates", None) or {}
    device = "cpu" if weight.is_meta else weight.device  # offloaded weights are fetched there
    return torch.arange(max([8, *rates.values()]), device=device)[None] % len(weight)
