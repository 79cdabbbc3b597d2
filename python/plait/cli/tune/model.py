"""Takes the shapes to tune from the calls that a model really makes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import plait.torch
from plait import _core
from plait.cli.array_files import DTYPES
from plait.cli.tune.results import Task
from plait.cli.tune.shapes import TRANSPOSES, Shape
from plait.torch import _private

_FORMATS = {torch.float8_e4m3fn: "_fp8", torch.uint8: "_fp4", torch.int8: "_fp4"}


def _linear_task(op: str, x: Tensor, weight: Tensor, result: Tensor) -> Task:
    rows = math.prod(result.shape[:-1])
    experts = len(weight) if op == "grouped_linear" else 1
    sizes = (-(-rows // experts), x.shape[-1], result.shape[-1])
    return Task(op + _FORMATS.get(weight.dtype, ""), Shape(sizes, tuple(TRANSPOSES.values())))


def tasks_of(path: str, dtype: str, batches: Sequence[int]) -> list[Task]:
    """Runs the model once on each number of tokens."""
    model = plait.torch.from_pretrained(path, dtype=getattr(torch, DTYPES[dtype]))
    words = model.get_input_embeddings().num_embeddings
    tasks: dict[Task, None] = {}

    def see(name: str, args: Any, result: Any) -> None:
        op = name.removeprefix("plait::")
        if name in ("plait::linear", "plait::grouped_linear") and result.numel() > 0:
            tasks[_linear_task(op, args[0], args[1], result)] = None
        elif op in _core.TUNED_OPERATORS and op.startswith("mhc_"):
            *tokens, streams, width = args[1 if op.startswith("mhc_post") else 0].shape
            tasks[Task(op, Shape((math.prod(tokens), streams, width), ()))] = None

    with torch.no_grad(), _private.watch_operators(see):
        for tokens in batches:
            model(torch.arange(tokens)[None] % words)
    return list(tasks)
