"""What each release's users stored, in tests/releases, still works."""

import csv
import json
import os
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import plait.torch as pt
import pytest
import torch
import transformers
from commands import PLAIT, ROOT, attempt, plait
from models import FAMILIES, LAYERS, layers_of, text_model_of, tiny_model, token_ids
from support import count_calls
from torch.testing import assert_close

RELEASES = ROOT / "tests" / "releases"


@pytest.fixture(params=sorted(RELEASES.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request):
    with torch.no_grad():
        yield request.param


@pytest.mark.slow
def test_its_tuning_file_and_its_search_are_taken_up(release, tmp_path):
    settings = {"PLAIT_TUNING": tmp_path / "tuning.txt", "PLAIT_ISA": "portable"}
    # As if they had been written here.
    theirs = re.search(r"^cpu (.*),", (release / "tuning.txt").read_text(), re.MULTILINE)[1]
    ours = json.loads(plait("info --json"))["cpu"]
    for name in ("tuning.txt", "search.jsonl"):
        text = (release / name).read_text().replace(theirs, ours)
        (tmp_path / name).write_text(text.replace("tuning.txt", str(tmp_path / "tuning.txt")))
    assert json.loads(plait("info --json", **settings))["tuning"]["entries"] == 2

    done = attempt(*PLAIT, "tune", release / "shapes.csv", "--threads=1", cwd=tmp_path, **settings)
    assert (done.returncode, "2 of 2 are already done" in done.stderr) == (0, True), done.stderr
    old, new = (
        list(csv.DictReader((folder / "best_result.csv").read_text().splitlines()))
        for folder in (release, tmp_path)
    )
    assert [{column: row[column] for column in old[0]} for row in new] == old


def test_its_hyper_connection(release):
    stored = torch.load(release / "connection.pt", weights_only=False)
    loaded = pt.HyperConnection(6, 3, norm=True)
    loaded.load_state_dict(stored["state"])
    for connection in (loaded, stored["module"]):
        assert_close(connection(stored["x"], torch.tanh).tensor(), stored["y"])


def test_its_parallel_layers(release):
    stored = torch.load(release / "parallel.pt")

    def result_of(rank):
        with pt.Group.from_name(f"release-{os.getpid()}", rank, 2, timeout=60) as group:
            model = torch.nn.Sequential(
                pt.ColumnParallelLinear(torch.nn.Linear(4, 5), group),
                pt.RowParallelLinear(torch.nn.Linear(5, 4), group),
            )
            model.load_state_dict(stored["states"][rank])
            return model(stored["x"]).detach()

    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(result_of, range(2))), [stored["y"]] * 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_its_patched_models(release, family):
    layer, head, *_ = torch.load(release / "patched.pt", weights_only=False)[family]
    model = pt.patch(tiny_model(family, width=16))
    layer.self_attn, layer.mlp = layers_of(model)[0].self_attn, layers_of(model)[0].mlp
    layers_of(model)[0], text_model_of(model).hc_head = layer, head
    calls, logits = count_calls(lambda: model(token_ids())), model(token_ids()).logits
    assert (calls["mhc_post_pre"], calls["mhc_head"]) == (LAYERS, 1)
    assert_close(logits, pt.unpatch(model)(token_ids()).logits, rtol=1e-4, atol=1e-4)


def stored(pattern):
    paths = sorted(RELEASES.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASES)))


@stored("*/models/*.pt")
def test_its_whole_pickled_models(path):
    if not transformers.__version__.startswith("5.27."):
        pytest.skip("they hold the classes of transformers 5.27, which other versions cannot run")
    model, ids, logits = torch.load(path, weights_only=False)
    with pt.count_routes() as routes:
        assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
    assert routes["mhc_post_pre", "kernel"] == len(model.model.layers)
    assert model.config._attn_implementation in ("eager", "sdpa")
    assert not model.model._forward_pre_hooks
    assert (pt.left_to_torch(model) == {}) == (path.stem != "hy4_mhc")
    assert_close(pickle.loads(pickle.dumps(model))(ids).logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["GatedResidual", "GatedLayer"])
def test_the_classes_that_its_pickled_qwen4_names(name):
    assert pickle.loads(f"cplait.torch._patch.gated_residual\n{name}\n.".encode()).__name__ == name


@stored("*/prepared.pt")
def test_its_prepared_weights(path):
    for_torch, for_numpy, fn = torch.load(path, weights_only=False)
    x, others = torch.randn(3, 4, 8), (torch.ones(3), torch.zeros(24))
    expected = pt.mhc_pre(x, fn, *others)[0]
    assert torch.equal(pt.mhc_pre(x, for_torch, *others)[0], expected)
    arrays = [each.numpy() for each in others]
    assert (
        sys.modules["plait"].mhc_pre(x.numpy(), for_numpy, *arrays)[0] == expected.numpy()
    ).all()


@stored("*/packed.pt")
def test_its_packed_weights(path):
    packed, codes, scales = torch.load(path, weights_only=False)
    x = torch.randn(3, 64)
    assert torch.equal(pt.linear(x, packed), pt.linear(x, codes, scales=scales))


@stored("*/with_streams*/config.json")
def test_its_model_with_streams(path):
    folder = path.parent
    ids, logits = torch.load(folder.with_suffix(".pt"))
    assert_close(pt.from_pretrained(folder)(ids).logits, logits, rtol=1e-4, atol=1e-4)
    in_runtime = sys.modules["plait"].Model(folder).logits(ids[0].tolist())
    assert_close(torch.from_numpy(in_runtime), logits[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("package", ["plait", "plait.torch"])
def test_functions_that_the_first_release_pickled(package):
    for module, name in [("mhc", "mhc_pre"), ("matmul", "matmul"), ("collectives", "all_gather")]:
        function = pickle.loads(f"c{package}._{module}\n{name}\n.".encode())
        assert function is getattr(sys.modules[package], name)
        assert pickle.loads(pickle.dumps(function)) is function
