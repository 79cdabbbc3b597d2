"""Writes what a release's users may have stored, into the folder named for the installed version.

Run it once for each release, with that release installed, and never change what it wrote.
tests/python/test_releases.py opens those files with every later one.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plait
import plait.torch as pt
import torch

HERE = Path(__file__).resolve().parent
FOLDER = HERE / plait.__version__
sys.path.insert(0, str(HERE.parent / "python"))


def write_search():
    """The temporary folder's name is taken out of the journal."""
    (FOLDER / "shapes.csv").write_text("M,K,N\n12,40,36\n1,64,32\n")
    with tempfile.TemporaryDirectory() as work:
        tuning = Path(work, "tuning.txt")
        command = [sys.executable, "-m", "plait", "tune", FOLDER / "shapes.csv", "--threads=1"]
        settings = {"PLAIT_TUNING": str(tuning), "PLAIT_ISA": "portable"}
        subprocess.run(command, cwd=work, env=os.environ | settings, check=True)
        for name in ("tuning.txt", "search.jsonl", "best_result.csv"):
            text = Path(work, name).read_text()
            (FOLDER / name).write_text(text.replace(str(tuning), "tuning.txt"))


def write_connection():
    connection, x = pt.HyperConnection(6, 3, norm=True), torch.randn(2, 3, 6)
    for parameter in connection.parameters():
        parameter.normal_()
    stored = {"state": connection.state_dict(), "module": connection, "x": x}
    torch.save({**stored, "y": connection(x, torch.tanh).tensor()}, FOLDER / "connection.pt")


def write_parallel_layers():
    up, down, x = torch.nn.Linear(4, 5), torch.nn.Linear(5, 4), torch.randn(3, 4)

    def state_of(rank):
        with pt.Group.from_name(f"release-{os.getpid()}", rank, 2) as group:
            layers = pt.ColumnParallelLinear(up, group), pt.RowParallelLinear(down, group)
            return torch.nn.Sequential(*layers).state_dict()

    with ThreadPoolExecutor(2) as pool:
        states = list(pool.map(state_of, range(2)))
    torch.save({"states": states, "x": x, "y": down(up(x))}, FOLDER / "parallel.pt")


def write_distributed_checkpoint():
    """Two ranks save after one step. What the next step gives is stored beside the checkpoint.

    Run this under the oldest torch that we support, which cannot read a newer torch's checkpoint.
    """
    from comm.launching import torch_ranks
    from comm.stored_checkpoint import build, state_of, train_one_step
    from torch.distributed import checkpoint

    @torch.enable_grad()
    def job(rank):
        os.chdir(FOLDER)  # the checkpoint records the path that it is given
        model, optimiser = build(seed=1)
        train_one_step(model, optimiser)
        checkpoint.save(state_of(model, optimiser), checkpoint_id="distributed")
        return train_one_step(model, optimiser)

    torch.save(torch_ranks(2, job, "plait")[0][0], FOLDER / "distributed.pt")


def write_patched_models():
    """Only the parts that `patch` changes, as the rest is for transformers to keep loading."""
    from models import FAMILIES, layers_of, text_model_of, tiny_model

    parts = {}
    for family in FAMILIES:
        model = pt.patch(tiny_model(family, width=16))
        layer, text = layers_of(model)[0], text_model_of(model)
        del layer.self_attn, layer.mlp
        for module in (*layer.modules(), *text.hc_head.modules()):
            if hasattr(module, "variance_epsilon"):  # older transformers' name for it
                module.eps = module.variance_epsilon
        parts[family] = layer, text.hc_head
    torch.save(parts, FOLDER / "patched.pt")


def write_whole_models():
    """With their logits. These hold transformers' classes too, so only its version reads them."""
    from models import tiny_llama, tiny_model, token_ids

    small = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 8, "num_attention_heads": 2}
    layer_types = ["sliding_attention", "compressed_sparse_attention"]
    whole = {
        "streams": pt.add_streams(tiny_llama("Llama", **small), streams=2),
        "deepseek_v4": tiny_model("deepseek_v4", layers=2, width=16, layer_types=layer_types),
        "hy4": tiny_model("hy4", layers=2, width=16),
    }
    models = {name: pt.patch(model, whole=True) for name, model in whole.items()}
    models["hy4_mhc"] = pt.patch(tiny_model("hy4", layers=1, width=16))
    (FOLDER / "models").mkdir(exist_ok=True)
    for name, model in models.items():
        torch.save((model, token_ids(), model(token_ids()).logits), FOLDER / f"models/{name}.pt")


def write_prepared():
    fn = torch.randn(24, 4 * 8)
    torch.save((pt.prepare(fn), plait.prepare(fn.numpy()), fn), FOLDER / "prepared.pt")
    codes, scales = torch.randint(256, (5, 32), dtype=torch.uint8), torch.rand(5, 2)
    torch.save((pt.prepare_linear(codes, scales=scales), codes, scales), FOLDER / "packed.pt")


def write_model_with_streams(folder, family, **settings):
    from models import tiny_llama, token_ids

    model = tiny_llama(family, hidden_size=16, intermediate_size=8, **settings)
    pt.add_streams(model, streams=3)
    for name, parameter in model.named_parameters():
        if "_connection" in name:
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(FOLDER / folder)
    torch.save((token_ids(), model(token_ids()).logits), FOLDER / f"{folder}.pt")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    with torch.no_grad():
        write_search()
        write_connection()
        write_parallel_layers()
        write_distributed_checkpoint()
        write_patched_models()
        write_whole_models()
        write_prepared()
        write_model_with_streams("with_streams", "Llama")
        write_model_with_streams("with_streams_mixtral", "Mixtral", num_local_experts=3)
