"""torch's private names are used in one module, and Plait stays right without any of them."""

import ast
import types

import plait.torch as pt
import pytest
import torch
from commands import ROOT
from models import tiny_model, token_ids
from plait.torch import _private
from support import assert_same_bits, make_params, run_python
from torch.testing import assert_close

SOURCES = sorted((ROOT / "python" / "plait").rglob("*.py"))
# Those of NamedTuple, os and argparse.
NOT_TORCHS = {"_asdict", "_fields", "_replace", "_exit", "_ArgumentGroup", "_ActionsContainer"}
# And transformers' own, which its models define or its converters hold.
NOT_TORCHS |= {"_apply_gate", "_keys_to_ignore_on_load_unexpected"}
NOT_TORCHS |= {"_keys_to_ignore_on_load_missing", "_attn_implementation", "_from_config"}
NOT_TORCHS |= {"_original_source_patterns", "_original_target_patterns"}


def private_names(path):
    """Those that a file gives a meaning to, and those that it uses."""
    defined, used = {path.stem, path.parent.name}, set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torch":
            used |= {*node.module.split("."), *(each.name for each in node.names)}
    return defined, {name for name in used if name.startswith("_") and not name.endswith("__")}


def test_only_one_module_uses_them():
    names = {path: private_names(path) for path in SOURCES if path.name != "_private.py"}
    ours = set().union(NOT_TORCHS, {"_core"}, *(defined for defined, _ in names.values()))
    assert {path.name: used - ours for path, (_, used) in names.items() if used - ours} == {}


class Without:
    """A module as `_private` sees it. torch itself still needs the name."""

    def __init__(self, module, hidden):
        self.module, self.hidden = module, hidden

    def __getattr__(self, name):
        if name == self.hidden:
            raise AttributeError(name)
        return getattr(self.module, name)


HIDDEN = [
    ("_C", "_len_torch_dispatch_stack"),
    ("_C", "_is_torch_function_mode_enabled"),
    ("_C", "_are_functorch_transforms_active"),
    ("_C", "_is_tracing"),
    ("_C", "_functorch"),
    ("profiler", "_is_profiler_enabled"),
    ("forward_ad", "_current_level"),
]


@pytest.mark.parametrize(("module", "name"), HIDDEN)
def test_calls_stay_right_without_one(module, name, monkeypatch):
    x, params = torch.randn(3, 4, 8), make_params(4, 8)

    def outcome():
        out = torch.empty_like(x)
        results = pt.mhc_pre(x, *params)
        pt.mhc_post(results[0], x, *results[1:], out=out)
        gradient = torch.func.grad(lambda x: pt.mhc_pre(x, *params)[0].sum())(x)
        return (
            *results,
            out,
            gradient,
            torch.func.jvp(pt.mhc_mix, (x, x[..., 0]), (x, x[..., 1]))[1],
        )

    expected = outcome()
    monkeypatch.setattr(_private, module, Without(getattr(_private, module), name))
    assert _private.is_observed() or _private.is_func_differentiating() is None
    assert_same_bits(outcome(), expected)


def test_a_patched_model_steps_aside_if_it_cannot_see_hooks(monkeypatch):
    model = pt.patch(tiny_model("deepseek_v4", layers=2))
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
    expected = model(token_ids()).logits
    monkeypatch.setattr(_private, "all_modules", types.SimpleNamespace())
    with pt.count_routes() as routes:
        assert_close(model(token_ids()).logits, expected, rtol=1e-4, atol=1e-4)
    assert ("mhc_post_pre", "kernel") not in routes


def test_a_shard_is_a_tensor_without_the_switch_for_subclasses(monkeypatch):
    monkeypatch.setattr(_private, "_C", Without(torch._C, "DisableTorchFunctionSubclass"))
    shard = torch.ones(2).as_subclass(pt._distributed.shard.Shard)
    assert (type(shard.plain()), (shard + 1).tolist()) == (torch.Tensor, [2, 2])


@pytest.mark.slow
def test_a_compiled_collective_is_not_dropped_without_torchs_effects():
    printed = run_python("""
        import os, torch
        del torch.library.Library._register_effectful_op
        import plait.torch as pt

        group = pt.Group.from_name(f"effects{os.getpid()}", 0, 1)

        def call(x):
            pt.all_reduce(x, group)
            pt.all_gather(x, group, out=x.clone())
            return x + 1

        with pt.count_routes() as routes:
            torch.compile(call, backend="aot_eager")(torch.ones(2))
        print(sum(routes.values()))
    """)
    assert printed.split()[-1] == "2"
