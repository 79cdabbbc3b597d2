"""Turns an ordinary transformers decoder into an mHC model."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from plait._checkpoint.streams import FORMAT, KEY, as_original, as_saved
from plait._variant import Variant
from plait.torch._models.hyper_connection import HyperConnection, collapse_streams
from plait.torch._models.patch import classes
from plait.torch._models.patch.streamed_layer import Fp32Connection, StreamedLayer

Model = TypeVar("Model", bound=nn.Module)

_CONNECTIONS = ("attn_connection", "mlp_connection")


@functools.cache
def _config_class(original: Any) -> Any:
    def to_json_file(self: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
        saved = as_saved(json.loads(self.to_json_string(*args, **kwargs)))
        Path(json_file_path).write_text(json.dumps(saved, indent=2) + "\n", "utf-8")

    def reduce(self: Any, _protocol: int) -> Any:
        return blank_config, (original,), vars(self)

    def get_config_dict(*args: Any, **kwargs: Any) -> Any:
        """peft reads a model's folder again, through the class of its config."""
        saved, unused = original.get_config_dict(*args, **kwargs)
        return as_original(saved), unused

    members = {"to_json_file": to_json_file, "__reduce_ex__": reduce, "__module__": __name__}
    members["get_config_dict"] = staticmethod(get_config_dict)
    return type(original.__name__, (original,), members)


def blank_config(original: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_config_class(original))


def collapse_input(_norm: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook before the model's last norm. Pickles name it."""
    return (collapse_streams(args[0]), *args[1:]) if args[0].dim() == 4 else args


def _layers_and_norm(model: Any) -> tuple[nn.ModuleList, nn.Module]:
    for layers, norm in (("layers", "norm"), ("h", "ln_f")):
        found = getattr(model.base_model, layers, None), getattr(model.base_model, norm, None)
        if (
            isinstance(found[0], nn.ModuleList)
            and len(found[0]) > 0
            and isinstance(found[1], nn.Module)
        ):
            return found[0], found[1]
    raise ValueError("it is not a list of decoder layers and then a norm")


def _connect(model: Any, layers: nn.ModuleList, streams: int, variant: Variant) -> None:
    for layer in layers:
        device, width = next(layer.parameters()).device, model.config.hidden_size
        for name in _CONNECTIONS:
            connection = Fp32Connection(
                width, streams, variant=variant, device=device, dtype=torch.float32
            )
            layer.add_module(name, connection.train(layer.training))
        vars(layer)["stream_count"] = streams


@torch.no_grad()
def _require_chain(model: Any, layers: nn.ModuleList, norm: nn.Module) -> None:
    """On a few tokens, each layer's result must reach the next, or the norm, unchanged."""
    inputs: list[Tensor] = []
    results: list[Tensor] = []

    def note_input(_module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs.append((args[0] if args else kwargs["hidden_states"]).clone())

    def note_result(_module: nn.Module, _args: Any, result: Any) -> None:
        results.append((result[0] if isinstance(result, tuple) else result).clone())

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for module in (*layers, norm):
            undo.enter_context(module.register_forward_pre_hook(note_input, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(note_result))
        ids = torch.arange(4, device=model.device)[None] % model.config.vocab_size
        model.eval().base_model(ids, use_cache=False)
    is_chain = len(inputs) == len(layers) + 1 and inputs[0].dim() == 3
    if not is_chain or not all(
        torch.equal(given.cpu(), made.cpu())
        for given, made in zip(inputs[1:], results, strict=False)
    ):
        raise ValueError("it does more than hand each layer's result to the next")


def add_streams(model: Model, streams: int = 4, *, variant: str | Variant = "deepseek_v4") -> Model:
    """Puts a hyper-connection in place of each residual connection of the model, and returns it.

    Its logits start as they were. `save_pretrained` then writes a folder for Plait's own
    `from_pretrained`. A model whose layers compute anything else is refused, and left as it was.

    Args:
        model: A transformers decoder, such as a Llama or GPT-2, before peft wraps it.
        streams: They start as copies of the embedding, and their mean goes to the last norm.
        variant: A variant's name, or a `Variant`.
    """
    given: Any = model
    if not hasattr(type(model), "base_model_prefix"):
        raise TypeError(
            f"model is of type {type(model).__name__}; expected a model of transformers"
        )
    if any(isinstance(each, StreamedLayer) for each in model.modules()):
        raise ValueError(f"model is a {type(model).__name__} that has streams already")
    checked = HyperConnection(1, streams, variant=variant, device="meta")
    layers = nn.ModuleList()
    try:
        layers, norm = _layers_and_norm(model)
        if not any(each.is_meta for each in model.parameters()):
            _require_chain(model, layers, norm)
        for layer in layers:
            classes.adopt(layer, StreamedLayer)
    except Exception as error:  # whatever a forward that we do not know may raise
        for layer in layers:
            if isinstance(layer, StreamedLayer):
                classes.release(layer)
        raise ValueError(
            f"model is a {type(model).__name__}, which cannot be given streams: {error}"
        ) from error
    _connect(model, layers, checked.streams, checked.variant)
    norm.register_forward_pre_hook(collapse_input)
    config = given.config
    settings = {"format": FORMAT, "model_type": config.model_type, "streams": checked.streams}
    setattr(config, KEY, settings | {"variant": dataclasses.asdict(checked.variant)})
    if type(config).__module__ != __name__:  # it may be the config of another model with streams
        config.__class__ = _config_class(config.__class__)
    # It is saved under its own names, as transformers' way back to older ones can hit ours too.
    given._weight_conversions = []
    return model


def restore_streams(model: Any) -> None:
    """Those that its config describes, if any."""
    if settings := getattr(model.config, KEY, None):
        add_streams(model, settings["streams"], variant=Variant(**settings["variant"]))
