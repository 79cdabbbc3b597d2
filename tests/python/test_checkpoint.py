"""The reader of checkpoints, on files that the safetensors package wrote and on damaged ones."""

import fnmatch
import json
import shutil

import huggingface_hub
import numpy as np
import plait.torch as pt
import pytest
import torch
from folders import FORMATS, compressed, configure, edit, fp8, modelopt, quantise, read
from models import tiny_llama
from plait._checkpoint import Checkpoint, Folder, Joined, joined
from safetensors.torch import save_file
from support import run_python

INDEX = "model.safetensors.index.json"
GATE, UP, DOWN = (f"layers.0.{name}_proj.weight" for name in ("gate", "up", "down"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wide").mkdir()
    (tmp_path / "wide/config.json").write_text('{"model_type": "llama"}')
    stored = {GATE: torch.randn(200, 192), UP: torch.randn(200, 192), DOWN: torch.randn(192, 160)}
    save_file(stored | {"norm.weight": torch.randn(5)}, tmp_path / "wide/model.safetensors")
    return tmp_path / "wide"


@pytest.fixture
def narrow(folder, tmp_path):
    quantise(folder, tmp_path / "narrow", FORMATS["compressed channel"])
    return tmp_path / "narrow"


def tensors_of(folder, **options):
    return Checkpoint(Folder(folder), **options).list_tensors()


def test_it_needs_neither_torch_nor_transformers(narrow):
    run_python(f"""
        import sys
        from plait._checkpoint import Checkpoint, Folder
        tensors = Checkpoint(Folder({str(narrow)!r})).list_tensors()
        assert tensors[{GATE!r}].read_values().shape == (200, 192)
        assert not {{"torch", "transformers", "safetensors", "huggingface_hub"}} & set(sys.modules)
    """)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_its_values_whole_and_in_shares(name, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(joined, "CHUNK_BYTES", 20_000)
    quantise(folder, tmp_path / "narrow", FORMATS[name])
    tensors, values = tensors_of(tmp_path / "narrow"), read(folder)
    assert tensors.keys() == values.keys()
    for key, tensor in tensors.items():
        assert np.array_equal(tensor.read_values(), values[key].numpy())
    both, expected = (
        Joined.of([[tensors[GATE], tensors[UP]]]),
        torch.cat([values[GATE], values[UP]]),
    )
    shares = [
        (both, expected),
        (both.share(-2, [slice(64, 128), slice(264, 328)]), expected[np.r_[64:128, 264:328]]),
        (both.share(-1, [slice(64, 160)]), expected[:, 64:160]),
        (Joined.of([[tensors[DOWN]]]).share(-2, [slice(0, 100)]), values[DOWN][:100]),
    ]
    for share, wanted in shares:
        got, codes = np.empty(share.shape, np.float32), np.empty(share.codes_shape, np.uint8)
        share.read_values(got)
        assert np.array_equal(got, wanted.numpy())
        share.read_codes(codes)
        grid, block = share.read_scales()
        scales = torch.from_numpy(grid.view(np.uint8) if grid.itemsize == 1 else grid)
        dtype = torch.float8_e4m3fn if FORMATS[name].kind == "fp8" else torch.uint8
        place = {"block": block, "part": (64, 192)} if len(share.columns) == 96 else {}
        eye = torch.eye(share.shape[1])
        got = pt.linear(eye, torch.from_numpy(codes).view(dtype), scales=scales, **place)
        assert torch.equal(got.T, wanted)


def test_fp4_that_is_stored_as_safetensors_own_type(folder, tmp_path):
    quantise(folder, narrow := tmp_path / "narrow", FORMATS["DeepSeek's MXFP4"])
    edit(narrow, lambda stored: stored.update({UP: stored[UP].view(torch.float4_e2m1fn_x2)}))
    assert tensors_of(narrow)[UP].stored.type == "F4"
    assert np.array_equal(tensors_of(narrow)[UP].read_values(), read(folder)[UP].numpy())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quantised by 'awq'"),
        ({"bits": 4, "group_size": 64}, "quantised as {'bits': 4"),
        ("fp8", "quantization_config is 'fp8'; expected a JSON object"),
        (fp8(fmt="e5m2"), "fmt is 'e5m2'"),
        (fp8(128), r"weight_block_size is \[128\]"),
        (fp8(16, 16), r"weight_block_size is \[16, 16\]"),
        (fp8(0, 128), r"weight_block_size is \[0, 128\]"),
        (modelopt("NVFP4"), "quant_algo is 'NVFP4'"),
        (modelopt(["FP8"]), r"quant_algo is \['FP8'\]"),
        ({"quantization": {"quant_algo": "W4A8_AWQ"}}, "quantization.quant_algo is 'W4A8_AWQ'"),
        (
            modelopt("MIXED_PRECISION") | {"quantized_layers": {"up": {"quant_algo": "NVFP4"}}},
            "quantized_layers.up.quant_algo is 'NVFP4'",
        ),
        (compressed("pack-quantized"), "format is 'pack-quantized'"),
        (compressed(type="int"), "group_0.weights.type is 'int'"),
        (compressed(symmetric=False), "symmetric is False"),
        (compressed(actorder="group"), "actorder is 'group'"),
        (compressed(strategy="tensor_group"), "strategy is 'tensor_group'"),
        (compressed(strategy="group", group_size=16), r"group_size is \[1, 16\]"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config is "),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
    ],
)
def test_settings_that_plait_cannot_honour_are_named_wherever_they_stand(folder, settings, message):
    (folder / "model.safetensors").unlink()
    places = [{"quantization_config": settings}, {"compression_config": settings}]
    for config in (*places, {"text_config": places[0]}):
        (folder / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match=message.replace("quantization_config", "_config")):
            Checkpoint(Folder(folder))


def test_modelopts_file_of_its_own_is_read(folder):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MXFP8"}}')
    assert Checkpoint(Folder(folder)).quantisation[:2] == ("modelopt", ((1, 32),))


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{UP}_zero_point", torch.ones(200, 1), "zero_point gives its weight zero points"),
        (f"{UP}_g_idx", torch.arange(192), "g_idx gives its weight columns in another order"),
        (f"{UP}_scale_2", torch.ones(1), "scale_2 gives its weight a second level"),
        (f"{UP}_scale_inv", torch.ones(200, 1), "more than one set of scales"),
        (f"{UP}_scale", torch.ones(100, 1), r"F32 \[100, 1\].* of 1 rows and all columns"),
        (f"{UP}_scale", torch.ones(192), r"F32 \[192\]; expected a scale for each block or row"),
        (f"{UP}_scale", torch.ones(200, 1, dtype=torch.int32), "expected a float type"),
        (UP, torch.ones(200, 192), "stored as F32, which takes no scales"),
        (UP, torch.ones(200, 192).to(torch.float8_e5m2), "F8_E5M2, which Plait cannot read"),
        (UP, torch.ones(200, 192).to(torch.float8_e4m3fnuz), "F8_E4M3FNUZ, which Plait cannot"),
        (UP, torch.ones(200, 192, dtype=torch.int8), "into blocks of 1 rows and 32 columns"),
        (UP, torch.ones(200).to(torch.float8_e4m3fn), "expected a matrix of codes"),
    ],
)
def test_tensors_that_would_change_a_weight_are_named(narrow, key, tensor, message):
    edit(narrow, lambda stored: stored.update({key: tensor}))
    with pytest.raises(ValueError, match=message):
        tensors_of(narrow)


def test_zero_points_of_zero_are_passed_over_and_no_scale_is_rounded(folder, narrow):
    changes = {f"{UP}_zero_point": torch.zeros(200, 1).to(torch.float8_e4m3fn)}
    changes[f"{UP}_scale"] = torch.full((200, 1), 0.1, dtype=torch.float64)
    edit(narrow, lambda stored: stored.update(changes))
    assert tensors_of(narrow).keys() == read(folder).keys()
    with pytest.raises(ValueError, match="scales that fp32 would round"):
        tensors_of(narrow)[UP].read_scales()


def entry(*offsets, dtype="F32", shape=(2,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, "b starts at byte"),
        ({"a": entry(0, 8), "b": entry(12, 20)}, "b starts at byte"),
        ({"a": entry(0, 8)}, "but its header describes"),
        ({"a": entry(0, 32, shape=[8])}, "but its header describes"),
        ({"a": entry(0, 16)}, r"of 8 bytes, but has offsets \[0, 16\]"),
        ({"a": entry(-8, 0)}, "expected a dtype, a shape and two offsets"),
        ({"a": entry(0, 16, shape=[-2, -2])}, "expected a dtype"),
        ({"a": entry(0, 16, shape=[4.0])}, "expected a dtype"),
        ({"a": entry(0, 16, dtype=["F32"])}, "expected a dtype"),
        ({"a": None}, "a is None"),
        ({"a": entry(0, 0, shape=[0, 2**62])}, "the limits are"),
        ({"a": entry(0, 16, dtype="C64")}, "a is stored as C64"),
        ([], "its header is a list"),
        ('{"a": 1, "a": 2}', "it has a twice"),
        ("[" * 10**5, "damaged or incomplete"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_damaged_header_is_named(folder, header, message):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
    with pytest.raises(ValueError, match=message):
        tensors_of(folder)


def test_a_file_that_is_cut_short_before_or_after_its_header_is_read(folder):
    tensors, file = tensors_of(folder), folder / "model.safetensors"
    for content in (b"", b"version https://git-lfs"):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="claims a header of"):
            tensors_of(folder)
        with pytest.raises(ValueError, match=f"it ends inside {UP}"):
            tensors[UP].read_values()


def shard(folder):
    stored = read(folder)
    shards = {key: "b.safetensors" if key == UP else "a.safetensors" for key in stored}
    for name in set(shards.values()):
        save_file({key: stored[key] for key in stored if shards[key] == name}, folder / name)
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    return stored, shards


def test_an_index_and_its_shards(folder):
    stored, shards = shard(folder)

    def with_index(changed):
        (folder / INDEX).write_text(json.dumps({"weight_map": changed}))
        return tensors_of(folder)

    # A tensor that the index misplaces or leaves out is still found once, and so is not in doubt.
    assert with_index({UP: "a.safetensors", GATE: "b.safetensors"}).keys() == stored.keys()
    with pytest.warns(UserWarning, match=r"says that bias is in a\.safetensors, but it is not"):
        with_index(shards | {"bias": "a.safetensors"})
    with pytest.raises(ValueError, match=r"has no c\.safetensors, though"):
        with_index(shards | {UP: "c.safetensors"})
    for name in ("../wide/b.safetensors", str(folder / "b.safetensors"), None):
        with pytest.raises(ValueError, match="expected the name of a file inside the folder"):
            with_index(shards | {UP: name})
    edit(folder, lambda own: own.update({UP: stored[UP]}), "a.safetensors")
    assert with_index(shards).keys() == stored.keys()
    edit(folder, lambda own: own[UP][-1, -1].add_(1), "a.safetensors")
    with pytest.raises(ValueError, match=f"{UP} is both in .* and differs"):
        with_index(shards)


def test_a_single_file_goes_before_an_index(folder):
    (folder / INDEX).write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
    assert UP in tensors_of(folder)
    save_file({"a": torch.ones(1)}, folder / "model-00001-of-00002.safetensors")
    with pytest.warns(UserWarning, match="has both model.safetensors and shards"):
        assert UP in tensors_of(folder)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` under any name. Returns the revision at which each file was sent."""
    sent = {}

    def snapshot_download(name, allow_patterns, revision=None):
        (snapshot := tmp_path / "commit").mkdir(exist_ok=True)
        for file in folder.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
                sent[file.name] = revision
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return sent


def test_only_what_is_needed_is_downloaded_and_all_from_one_commit(folder, hub):
    stored, _ = shard(folder)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (folder / name).touch()
    assert Checkpoint(Folder("some/model", revision="v1")).list_tensors().keys() == stored.keys()
    weights = dict.fromkeys((INDEX, "a.safetensors", "b.safetensors"), "commit")
    assert hub == {"config.json": "v1"} | weights


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"quantization_config": modelopt("NVFP4")}, {}, "NVFP4"),
        ({"model_type": "unheard_of"}, {}, "unheard_of"),
        ({"architectures": ["LlamaForRewardModel"]}, {}, "LlamaForRewardModel"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers is 1000000000; the limit is 4096"),
        ({"dtype": "int8"}, {}, "dtype is int8"),
        ({"hidden_size": "wide"}, {}, "hidden_size"),
        ({}, {"dtype": "float64"}, "dtype is float64"),
        ({}, {"load_in_8bit": True}, "no option load_in_8bit"),
        ({}, {"device_map": {"": 0}}, "device_map is {'': 0}"),
    ],
)
def test_what_the_config_rules_out_downloads_no_weights(folder, hub, changes, options, message):
    tiny_llama("Llama").config.save_pretrained(folder)
    configure(folder, **changes)
    with pytest.raises((ValueError, TypeError), match=message):
        pt.from_pretrained("some/model", **options)
    assert set(hub) <= {"config.json"}


def test_a_name_that_is_not_in_the_cache(tmp_path):
    with pytest.raises(OSError, match=r"path is 'some/model'.* could not be had from the cache"):
        pt.from_pretrained("some/model", local_files_only=True, cache_dir=tmp_path)
