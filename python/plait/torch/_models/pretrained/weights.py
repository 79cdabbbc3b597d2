"""Gives a blank model the weights of a checkpoint, each read straight into its place."""

import re
import warnings
from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading

from plait._checkpoint import Joined
from plait.torch._models.fp8_table import Fp8Table
from plait.torch._models.patch import parts
from plait.torch._models.patch.parts import SCALES
from plait.torch._models.pretrained.blank import put
from plait.torch._models.pretrained.names import Converted, Source, as_numpy, values_of
from plait.torch._models.pretrained.split import Cut
from plait.torch._operators.library import empty_weight


def _dtype_of(model: Any, name: str, blank: Tensor) -> torch.dtype:
    module = model.get_submodule(name.rpartition(".")[0])
    # With an fp32 weight, such a norm would turn all that follows it to fp32.
    if isinstance(module, parts.Norm) and module.plait_follows_weight_dtype():
        return cast(torch.dtype, model.config.dtype)
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if blank.dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    is_kept = blank.is_floating_point() and any(re.search(pattern, name) for pattern in kept)
    return torch.float32 if is_kept else blank.dtype


def _read_values(source: Source, cut: Cut | None, dtype: torch.dtype) -> Tensor:
    if isinstance(source, Converted):
        values = source.make()
        if cut:
            runs = [values.movedim(cut.axis, 0)[each] for each in cut.kept]
            values = torch.cat(runs).movedim(0, cut.axis)
        return empty_weight(values.shape, dtype).copy_(values)
    values = empty_weight(source.shape, dtype)
    source.read_values(as_numpy(values))
    return values


def _read_codes(source: Joined) -> Tensor:
    is_fp8 = source.pieces[0].format == "fp8"  # transformers takes FP4 only as int8
    codes = empty_weight(source.codes_shape, torch.float8_e4m3fn if is_fp8 else torch.int8)
    source.read_codes(as_numpy(codes))
    return codes


def _load_quantised(model: Any, name: str, source: Joined, dtype: torch.dtype) -> bool:
    """Returns False if the weight's module cannot take codes."""
    path, _, own = name.rpartition(".")
    module: Any = model.get_submodule(path)
    if isinstance(module, parts.Product) and own in module.plait_weights:
        # save_pretrained cuts the scales of experts' gates and ups apart.
        groups = 2 if own == "gate_up_proj" else getattr(module, "n_groups", 1)
        grid, block = source.read_scales(groups)
        scales = empty_weight(grid.shape, getattr(torch, grid.dtype.name))
        as_numpy(scales)[:] = grid.ravel()
        for suffix, tensor in (("", _read_codes(source)), (SCALES, scales)):
            put(model, name + suffix, nn.Parameter(tensor, requires_grad=False))
        if module.plait_split and module.plait_split.part and own != "gate_up_proj":
            module.plait_split.block = block
        return True
    # transformers takes a model's dtype from its first weight, which is the input's table.
    is_table = type(module) is nn.Embedding and module is not model.get_input_embeddings()
    if is_table and (scale := source.single_scale) is not None:
        model.set_submodule(path, Fp8Table(_read_codes(source), scale, dtype))
        return True
    return False


def load(model: Any, sources: dict[str, Source], cuts: dict[str, Cut]) -> None:
    """The model is patched already, so its modules say which can take a quantised weight."""
    state, names_of = model.state_dict(keep_vars=True), defaultdict(list)
    for name, blank in state.items():
        names_of[id(blank)].append(name)  # a tied weight has two
    widened = []
    for name in {id(state[name]): name for name in sources}.values():
        source, blank, cut = sources[name], state[name], cuts.get(name)
        dtype = _dtype_of(model, name, blank)
        if isinstance(source, Joined):
            source = source.share(*cut) if cut else source
            is_quantised = source.has_codes and len(names_of[id(blank)]) == 1
            if is_quantised and _load_quantised(model, name, source, dtype):
                continue
        widened += [piece.name for piece in source.pieces if piece.scales]
        tensor = _read_values(source, cut, dtype)
        if isinstance(blank, nn.Parameter):
            tensor = nn.Parameter(tensor, blank.requires_grad)
        for each in names_of[id(blank)]:
            put(model, each, tensor)
    if widened:
        what = f"{len(widened)} quantised weights, such as {widened[0]},"
        warnings.warn(f"{what} are widened, as their modules cannot take codes", stacklevel=1)


def load_adapter(model: Any, config: Any, tensors: dict[str, Any]) -> None:
    state = {name: values_of(each, "cpu") for name, each in tensors.items()}
    options = {"ignore_mismatched_sizes": True}  # so that our own error can name the tensor
    report = model.load_adapter(peft_config=config, adapter_state_dict=state, **options)
    # transformers 5.17 does not place the modules that an adapter holds whole, such as a head.
    keys = {key.replace(".modules_to_save.default", ""): key for key in report.missing_keys}
    unplaced = {*report.unexpected_keys}
    model.load_state_dict({keys[name]: state[name] for name in keys.keys() & unplaced}, False)
    if strays := [*sorted(keys.keys() ^ unplaced), *report.mismatched_keys]:
        raise ValueError(f"the adapter and its base disagree on {strays[0]}")


def describe_quantisation(model: Any, settings: dict[str, Any]) -> None:
    """Whatever format it came from, the model now is, and is saved as, transformers' FP8."""
    for config in (model.config, model.config.get_text_config()):
        for name in ("quantization_config", "compression_config"):
            vars(config).pop(name, None)
    modules = dict(model.named_modules())
    scales = [name for name in model.state_dict() if name.endswith(SCALES)]
    tables = [name for name, each in modules.items() if isinstance(each, Fp8Table)]
    products = {name for name, each in modules.items() if isinstance(each, parts.Product)}
    wide = sorted(products - {name.rpartition(".")[0] for name in scales})
    if scales or tables:
        lists = {"modules_to_not_convert": wide, "modules_to_convert": tables or None}
        model.config.quantization_config = lists | settings
    # Whatever gives a weight its stored name, or cuts it into experts, must do so to its scales.
    for each in list(model._weight_conversions):
        sources, (target, *_) = (
            [pattern.removesuffix("$") + SCALES for pattern in patterns]
            for patterns in (each._original_source_patterns, each._original_target_patterns)
        )
        if any(f"{name}.weight".endswith(each.target_patterns[0]) for name in tables):
            model._weight_conversions.remove(each)  # transformers 5.17 would shard the scale too
        elif any(name.endswith(each.target_patterns[0] + SCALES) for name in scales):
            steps = [each.operations] if isinstance(each, loading.WeightConverter) else []
            twin = type(each)(sources, target, *steps)
            twin.scope_prefix, twin.base_model_prefix = each.scope_prefix, each.base_model_prefix
            model._weight_conversions.append(twin)
