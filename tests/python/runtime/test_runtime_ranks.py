"""The runtime on several ranks."""

import json
import os
import shutil
import signal
import sys
import time

import folders
import numpy as np
import plait
import psutil
import pytest
from commands import plait as plait_command
from commands import run
from families import DISTINCT, build, tokens
from launching import by_hand, local_ranks, mpiexec, needs_mpi, torch_ranks, torchrun
from plait._runtime import topology
from plait.cli.bench import checkpoint

PROMPTS = [tokens(count, seed=count) for count in (3, 150, 10)]
SAMPLED = {"max_tokens": 12, "temperature": 0.8, "seed": 5, "ignore_eos": True}


def results_of(model):
    streamed = [item.logprob for item in model.stream(PROMPTS[0], **SAMPLED)]
    scores = [each.tolist() for each in model.score(PROMPTS)]
    return model.logits(PROMPTS[1]).tolist(), model.generate(PROMPTS, **SAMPLED), scores, streamed


def on_ranks(size, folder, function=results_of, **options):
    def work(group):
        plait.set_num_threads(1 + group.rank % 2)
        return function(plait.Model(folder, group=group, **options))

    return local_ranks(size, work)


@pytest.mark.parametrize("case", DISTINCT)
@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_same_bits_on_every_rank(case, size, folder_of):
    dtype = "fp32" if size == 4 else "bf16"
    expected = results_of(plait.Model(folder_of(case), dtype))
    assert on_ranks(size, folder_of(case), dtype=dtype) == [expected] * size


@pytest.mark.parametrize(
    "name",
    [
        "DeepSeek's MXFP4",
        "fp64 blocks of 96",
        "fp16 blocks, ragged",
        "AutoFP8",
        "compressed channel",
        "fp8",
        "mxfp4",
    ],
)
def test_quantised_weights_that_are_cut_inside_their_blocks(name, tmp_path):
    folder, options = tmp_path / "wide", {"dtype": "bf16"}
    sizes = {
        "hidden_size": 192,
        "head_dim": 48,
        "intermediate_size": 1120,
        "moe_intermediate_size": 352,
    }
    build("qwen3_moe", **sizes).save_pretrained(folder)
    if name in folders.FORMATS:
        folders.quantise(folder, folder := tmp_path / "narrow", folders.FORMATS[name])
    else:
        options["quantize"] = name
    expected = results_of(plait.Model(folder, **options))
    for size in (2, 8):
        assert on_ranks(size, folder, **options) == [expected] * size


@pytest.mark.parametrize("case", ["deepseek_v4", "qwen3_moe"])
@pytest.mark.parametrize("size", [3, 11])
def test_other_counts_are_right_and_repeatable(case, size, folder_of):
    def work(model):
        return (
            model.logits(PROMPTS[1]),
            model.logits(PROMPTS[1][:5]),
            model.info()["has_common_bits"],
        )

    first, *others = on_ranks(size, folder_of(case), work)
    np.testing.assert_allclose(first[0], plait.Model(folder_of(case)).logits(PROMPTS[1]), atol=2e-5)
    assert np.array_equal(first[0][:5], first[1])
    assert all(np.array_equal(first[0], each[0]) for each in others)
    assert not first[2]


def test_exchanges_that_take_several_rounds_and_a_ranks_share_of_the_weights(tmp_path):
    sizes = {
        "hidden_size": 2560,
        "vocab_size": 16384,
        "o_groups": 4,
        "moe_intermediate_size": 512,
        "index_topk": 8,
    }
    checkpoint.write(tmp_path, **checkpoint.NARROW | sizes)

    def work(model):
        return model.score(tokens(512))[0].tolist(), model.info()["weight_bytes"]

    scores, whole = work(plait.Model(tmp_path))
    assert whole < 1.03 * (tmp_path / "model.safetensors").stat().st_size
    held_by_all = 4 * 24 * 4 * 2560 * 4 + 2e6  # mHC's parameters, and the smallest products
    for got, share in on_ranks(4, tmp_path, work):
        assert got == scores
        assert share < 1.05 * whole / 4 + held_by_all


@pytest.mark.slow
def test_a_long_step_between_hosts_runs_in_parts_with_the_same_bits(tmp_path):
    sizes = {"hidden_size": 2560, "n_routed_experts": 8, "index_topk": 8}
    checkpoint.write(tmp_path, **checkpoint.NARROW | sizes)
    # The parts are unlike: only the long prompts give the indexer a choice to exchange.
    prompts = [tokens(500), tokens(77, seed=1), *[tokens(9, seed=seed) for seed in range(20)]]

    def work(model):
        scores = [each.tolist() for each in model.score(prompts)]
        return scores, model.generate(prompts, **SAMPLED)

    def job(rank):
        model = plait.Model(tmp_path, group=plait.Group.from_torch(link="engine"))
        results = work(model)
        if rank == 1:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(RuntimeError, match="rank 1"):
            model.score(prompts * 100)
        return results

    assert torch_ranks(2, job, "gloo") == [[work(plait.Model(tmp_path))], None]


def test_rank_0s_arguments_and_errors_count(folder_of):
    def work(group):
        model = plait.Model(folder_of("llama"), group=group, step_tokens=5 + group.rank)
        with pytest.raises(ValueError, match="the prompt is empty"):
            model.logits([1] * group.rank)
        return model.generate([PROMPTS[1]] * (1 + group.rank), 5 + group.rank, temperature=1)

    first, second = local_ranks(2, work)
    assert first == second
    assert len(first) == 1


@pytest.mark.parametrize("difference", ["weights", "config", "dtype", "missing"])
def test_a_rank_that_loaded_another_model_is_named(difference, folder_of, tmp_path):
    other = shutil.copytree(folder_of("llama"), tmp_path / "other")
    if difference == "weights":
        folders.edit(
            other, lambda stored: stored["model.layers.1.mlp.up_proj.weight"][5, 7].add_(1)
        )
    folders.configure(
        other,
        **{"config": {"rms_norm_eps": 0.1}, "missing": {"num_hidden_layers": 3}}.get(
            difference, {}
        ),
    )

    def work(group):
        is_odd = group.rank == 2
        plait.Model(
            other if is_odd else folder_of("llama"),
            "bf16" if is_odd and difference == "dtype" else None,
            group=group,
        )

    errors = local_ranks(4, work)
    assert all(isinstance(each, ValueError) for each in errors)
    assert all("rank 2" in str(errors[rank]) for rank in (0, 1, 3))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_launchers_rank_that_dies_is_named(victim, folder_of):
    def work(group):
        model = plait.Model(folder_of("deepseek_v4"), group=group)
        if group.rank == victim:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        model.generate([PROMPTS[1]] * 50, 1500, ignore_eos=True)

    errors = local_ranks(2, work)
    assert errors[victim] is None
    assert f"rank {victim}" in str(errors[1 - victim])


def children():
    return sorted(
        (
            each
            for each in psutil.Process().children()
            if "plait._runtime" in " ".join(each.cmdline())
        ),
        key=lambda each: each.pid,
    )


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_that_the_model_starts(ranks, folder_of):
    affinity, threads = os.sched_getaffinity(0), plait.get_num_threads()
    expected = results_of(plait.Model(folder_of("deepseek_v4"), ranks=1))
    model = plait.Model(folder_of("deepseek_v4"), ranks=ranks)
    assert results_of(model) == expected
    with pytest.raises(ValueError, match="temperature is -1"):
        model.generate([1], temperature=-1)
    places = topology.place_ranks(topology.find_nodes(), ranks)
    assert [set(each.cpu_affinity()) for each in children()] == [
        set().union(*each) for each in places
    ]
    assert (os.sched_getaffinity(0), plait.get_num_threads()) == (affinity, threads)
    del model
    assert not children()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda each: each.name)
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_child_that_dies_or_hangs_is_named_and_nothing_is_left(victim, how, is_busy, folder_of):
    model = plait.Model(folder_of("llama"), ranks=2, timeout=1)
    stream = model.stream([1], 1000, ignore_eos=True) if is_busy else None
    children()[victim].send_signal(how)
    with pytest.raises(RuntimeError, match=f"rank {victim}"):
        list(stream or model.stream([1], 1000, ignore_eos=True))
    assert not children()
    with pytest.raises(RuntimeError, match=f"have ended: .*rank {victim}"):
        model.logits([1])


def test_a_child_that_cannot_load_gives_its_own_error(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    folders.configure(folder, hidden_act="gelu")
    with pytest.raises(ValueError, match="hidden_act is gelu"):
        plait.Model(folder, ranks=2)
    assert not children()


def test_a_script_needs_no_guard_and_its_children_end_with_it(folder_of, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, plait, psutil, sys\n"
        "model = plait.Model(sys.argv[1], ranks=2)\n"
        "model.logits([1])\n"
        "print(*(each.pid for each in psutil.Process().children()), flush=True)\n"
        "os._exit(0)\n"
    )
    ranks = [
        int(each)
        for each in run(sys.executable, tmp_path / "script.py", folder_of("llama")).split()
    ]
    assert len(ranks) == 2

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_running, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def made_up_machine(folder, cores_of_nodes):
    """Each core has two CPUs, which Linux numbers far apart. Returns all the CPUs."""
    total, first = sum(cores_of_nodes), 0
    for node, cores in enumerate(cores_of_nodes):
        (folder / f"node/node{node}").mkdir(parents=True)
        spans = (f"{start}-{start + cores - 1}" for start in (first, total + first) if cores)
        (folder / f"node/node{node}/cpulist").write_text(",".join(spans) + "\n")
        first += cores
    for cpu in range(2 * total):
        (folder / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / f"cpu/cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % total},{cpu % total + total}\n"
        )
    return set(range(2 * total))


@pytest.mark.parametrize(
    ("cores_of_nodes", "expected"),
    [
        ([4], [4]),
        ([4, 4], [4, 4]),
        ([4, 4, 0, 0], [4, 4]),  # two have only memory
        ([2] * 3, [6]),
        ([2] * 4, [2] * 4),
        ([3, 3, 2] * 2, [8, 8]),
        ([1] * 8, [1] * 8),
        ([1] * 12, [3] * 4),
        ([1] * 16, [2] * 8),
        ([8, 1], [9]),
    ],
)
def test_the_default_ranks_on_made_up_machines(cores_of_nodes, expected, tmp_path):
    nodes = topology.find_nodes(made_up_machine(tmp_path, cores_of_nodes), tmp_path)
    places = topology.place_ranks(nodes, topology.usual_ranks(nodes))
    assert [len(each) for each in places] == expected
    assert all(sum(set(node) <= set(place) for place in places) == 1 for node in nodes)
    assert all(len(core) == 2 for place in places for core in place)


def test_placement_within_an_affinity_mask_and_for_a_chosen_count(tmp_path):
    cpus = made_up_machine(tmp_path, [4, 4])
    assert topology.usual_ranks(topology.find_nodes({4, 5, 13}, tmp_path)) == 1
    nodes = topology.find_nodes(cpus, tmp_path)
    firsts = {
        ranks: [[min(core) for core in place] for place in topology.place_ranks(nodes, ranks)]
        for ranks in (3, 4, 16)
    }
    assert firsts[4] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert firsts[3] == [[0, 1], [2, 3, 4], [5, 6, 7]]
    assert firsts[16] == [[rank // 2] for rank in range(16)]
    assert topology.find_nodes({0, 1}, tmp_path / "a system without NUMA") == [[{0}, {1}]]


LAUNCHED = """
import os, sys, plait
if "RANK" in os.environ:
    import torch.distributed
    torch.distributed.init_process_group("gloo")
    group = plait.Group.from_torch()
else:
    from mpi4py import MPI
    group = plait.Group.from_mpi(MPI.COMM_WORLD)
prompts = [range(150), range(3)]
settings = {"max_tokens": 9, "temperature": 1, "seed": 0}
for folder in sys.argv[1:]:
    expected = plait.Model(folder, "bf16", ranks=1).generate(prompts, **settings)
    assert plait.Model(folder, "bf16", group=group).generate(prompts, **settings) == expected
sys.stdout.write(f"same on {group.hosts} hosts, torch {'torch' in sys.modules}\\n")
"""


@pytest.fixture
def launched(folder_of, tmp_path):
    (tmp_path / "launched.py").write_text(LAUNCHED)
    return tmp_path / "launched.py", folder_of("deepseek_v4"), folder_of("llama, biases")


@needs_mpi
@pytest.mark.slow
def test_under_mpiexec_with_no_torch(launched):
    assert mpiexec(2, *launched).count("same on 1 hosts, torch False") == 2


@pytest.mark.slow
def test_under_torchrun(launched):
    assert torchrun(2, *launched).count("same on 1 hosts") == 2


@pytest.mark.slow
def test_across_two_hosts_of_different_levels(launched, two_hosts):
    lowest = [each for each in plait._core.cpu_info()["levels"] if each != "portable"][:1]
    older = [*two_hosts[1], "env", *(f"PLAIT_ISA={each}" for each in lowest)]
    outputs = by_hand(
        launched, [two_hosts[0], two_hosts[0], older, older], "192.0.2.1", GLOO_SOCKET_IFNAME="wire"
    )
    assert all("same on 2 hosts" in each for each in outputs), outputs


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_runtime_uses_the_tuners_winners_and_keeps_its_bits(ranks, folder_of, tmp_path):
    folder, tuning = folder_of("deepseek_v4"), {"PLAIT_TUNING": tmp_path / "tuning.txt"}
    command = (
        f"tune --model {folder} --tokens 40 --ranks {ranks} --threads 2 --out {tmp_path} --json"
    )
    operators = {each["op"] for each in json.loads(plait_command(command, **tuning))["results"]}
    assert operators == {"linear", "grouped_linear", *["matmul_reduce_scatter"] * (ranks - 1)}
    program = f"""
import os, plait, zlib
name, rank = str(os.getpid()), int({ranks} > 1 and os.fork() == 0)
plait.set_num_threads(2)
model = plait.Model({str(folder)!r}, "bf16", group=plait.Group.from_name(name, rank, {ranks}))
logits = model.logits(range(40))
if rank == 0:
    print(zlib.crc32(logits), plait.tuning_info().uses)
"""
    untuned, tuned = (run(sys.executable, "-c", program, **each).split() for each in ({}, tuning))
    assert untuned == [tuned[0], "0"]
    assert int(tuned[1]) >= 15


@pytest.mark.slow
def test_a_family_that_the_runtime_refuses_is_tuned_through_torch(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    folders.configure(folder, hidden_act="gelu")
    assert "linear" in plait_command(f"tune --model {folder} --tokens 3 --list")


def test_a_whole_step_keeps_its_bits_on_64_simulated_workers(tmp_path):
    checkpoint.write(
        tmp_path,
        **checkpoint.NARROW | {"hidden_size": 1024, "num_attention_heads": 64, "index_topk": 40},
    )
    model, results = plait.Model(tmp_path, prefix_cache=False), []
    *_, fork_joins, _ = plait._core.simulate(
        64, 1, lambda: results.append(model.generate(tokens(700), **SAMPLED))
    )
    assert fork_joins > 100
    assert results == [model.generate(tokens(700), **SAMPLED)]
