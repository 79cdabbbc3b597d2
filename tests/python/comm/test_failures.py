"""Whatever a peer does, a rank gets an error that names it, and never hangs."""

import contextlib
import multiprocessing
import os
import re
import secrets
import signal
import socket
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import plait
import pytest
from launching import HERE, by_hand, forked, local_ranks, mpiexec, needs_mpi

X = np.ones((4, 6), np.float32)
NOBODY = 65534


def failure_of(call):
    """Its message, and how long it took to come."""
    start = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        call()
    return str(caught.value), time.monotonic() - start


@pytest.mark.parametrize(
    ("leave", "words"),
    [
        (lambda group: os.kill(os.getpid(), signal.SIGKILL), "rank 1 has died"),
        (lambda group: group.close(), "rank 1 has closed the group"),
    ],
)
def test_a_peer_goes(leave, words):
    def rank(group):
        plait.all_reduce(X, group)
        if group.rank == 1:
            return leave(group)
        first = failure_of(lambda: plait.matmul_all_reduce(X, X.T, group))
        return first, failure_of(lambda: plait.all_gather(X, group)), failure_of(group.check)

    results = local_ranks(3, rank)
    for (message, seconds), *later in results[::2]:
        assert words in message
        assert seconds < 5
        assert all("the group is broken" in message for message, _ in later)


def test_a_peer_dies_in_mid_call_and_its_child_lives_on():
    def rank(group):
        if group.rank == 1:
            if os.fork() == 0:
                time.sleep(1)
                os._exit(0)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        large = np.ones(1 << 22, np.float32)
        return failure_of(lambda: [plait.all_reduce(large, group).size for _ in range(10**6)])

    message, seconds = local_ranks(2, rank)[0]
    assert "rank 1 has died" in message
    assert seconds < 5


def test_check_finds_a_death_without_a_call():
    def rank(group):
        if group.rank == 1:
            os._exit(1)
        return failure_of(lambda: [(group.check(), time.sleep(0.01)) for _ in range(1000)])[0]

    assert "rank 1 has died" in local_ranks(2, rank)[0]


def test_a_peer_never_calls():
    def rank(group):
        if group.rank == 1:
            time.sleep(2.5)
        return failure_of(lambda: plait.all_reduce(X, group))[0]

    early, late = local_ranks(2, rank, timeout=1)
    assert "timed out after 1 s of waiting for rank 1" in early
    assert "rank 0 failed: timed out" in late


def test_a_slow_peer_is_not_taken_for_dead():
    name = secrets.token_hex(8)

    def rank(number):
        time.sleep(number == 0)
        group = plait.Group.from_name(name, number, 3)
        time.sleep(number == 2)
        return plait.all_reduce(X, group)[0, 0]

    assert forked([lambda number=number: rank(number) for number in range(3)]) == [3] * 3


@pytest.mark.parametrize(
    ("odd_call", "words"),
    [
        (
            lambda group: plait.reduce_scatter(X, group),
            "rank 2 calls reduce_scatter on fp32 [4, 6]",
        ),
        (lambda group: plait.all_reduce(X.T, group), "rank 2 calls all_reduce on fp32 [6, 4]"),
        (lambda group: plait.all_reduce(X.astype("f2"), group), "all_reduce on fp16 [4, 6]"),
        (lambda group: plait.all_reduce(X[:0], group), "all_reduce on fp32 [0, 6]"),
    ],
)
def test_all_raise_when_they_disagree_and_can_go_on(odd_call, words):
    def rank(group):
        with pytest.raises(ValueError, match=re.escape(words)):
            odd_call(group) if group.rank == 2 else plait.all_reduce(X, group)
        with pytest.raises(
            ValueError, match=re.escape("rank 2's share is 3, but it has shape [4, 6]")
        ):
            plait.all_gather(X, group, total_rows=11)
        with pytest.raises(ValueError, match="with a bias"):
            plait.matmul_all_reduce(X, X.T, group, bias=X[:, 0] if group.rank == 1 else None)
        return plait.all_reduce(X, group)[0, 0]

    assert local_ranks(3, rank) == [3] * 3


VAST = np.broadcast_to(np.float32(1), (1 << 22, 1 << 22))
FAILING_CALLS = [
    lambda group: plait.all_reduce(VAST, group),  # there is no memory for its result
    lambda group: plait.all_reduce(X.astype("f8"), group),
    lambda group: plait.all_reduce(X, group, plan=plait.Plan(lag=9)),
    lambda group: plait.all_reduce(X, group=group, unknown_option=1),
    lambda group: plait.all_gather(X, group, total_rows="many"),
    lambda group: plait.matmul_all_reduce(X, X, group),
    lambda group: plait.tune("matmul", (0, 0, 0), group=group),
]


def test_a_call_that_fails_on_some_ranks_fails_on_all_and_the_next_ones_pair_up():
    fails = np.random.default_rng(0).random((200, 3)) < 0.25
    fails[-1] = False

    def rank(group):
        results = []
        for step, failing in enumerate(fails):
            try:
                if failing[group.rank]:
                    FAILING_CALLS[step % len(FAILING_CALLS)](group)
                results.append(plait.all_reduce(X * step, group)[0, 0])
            except (MemoryError, TypeError, ValueError):
                results.append(None)
        return results

    expected = [None if failing.any() else 3 * step for step, failing in enumerate(fails)]
    assert local_ranks(3, rank) == [expected] * 3


def test_the_others_hear_of_a_failed_call_without_waiting_for_the_next():
    heard = multiprocessing.get_context("fork").Event()

    def rank(group):
        with pytest.raises(ValueError, match=["failed on rank 1", "plan.lag is 9"][group.rank]):
            plait.all_reduce(X, group, plan=plait.Plan(lag=9 * group.rank))
        return heard.set() if group.rank == 0 else heard.wait(20)

    assert local_ranks(2, rank) == [None, True]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_death_or_ctrl_c_is_seen_in_the_middle_of_a_long_product(ending):
    a = np.ones((256, 2048), np.float16)
    b = np.broadcast_to(a[:1].T, (2048, 1 << 20))

    def rank(group):
        plait.set_num_threads(1)
        out = np.zeros((512, 1 << 20), np.float16)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if group.rank == (ending == signal.SIGKILL):
            threading.Timer(0.3, os.kill, (os.getpid(), ending)).start()
        with pytest.raises(
            (RuntimeError, KeyboardInterrupt), match=r"^$|rank 1 has died|interrupted"
        ):
            plait.all_gather_matmul(a, b, group, out=out)
        return out[:, -1].any()  # whether any rank's rows were multiplied to the end

    assert local_ranks(2, rank)[0] is np.False_


def test_a_rank_that_has_finished_may_go_while_another_computes():
    a = np.ones((256, 2048), np.float16)

    def rank(group):
        b = np.broadcast_to(a[:1].T, (2048, [1 << 15, 1][group.rank]))
        return float(plait.all_gather_matmul(a, b, group).min())

    assert local_ranks(2, rank) == [2048] * 2


@pytest.mark.slow
def test_groups_outlive_torch_distributed_and_serve_exit_handlers(tmp_path):
    printed = by_hand([HERE / "restarts.py", tmp_path / "store"], [[], [], []])
    assert all(text.endswith("at exit 3.0\n") and "Error" not in text for text in printed), printed


@needs_mpi
def test_mpi_that_has_not_begun_or_has_ended():
    source = """
        import mpi4py, numpy as np, plait, pytest
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        with pytest.raises(ValueError, match="MPI is not initialised"):
            plait.Group.from_mpi(MPI.COMM_WORLD)
        MPI.Init()
        group = plait.Group.from_mpi(MPI.COMM_WORLD, link="engine")
        MPI.Finalize()
        with pytest.raises(RuntimeError, match="MPI is finalised"):
            plait.all_reduce(np.ones(1, "f4"), group)
        with pytest.raises(ValueError, match="is finalised"):
            plait.Group.from_mpi(MPI.COMM_WORLD)
    """
    mpiexec(2, "-c", textwrap.dedent(source))


def test_ctrl_c_ends_a_wait():
    def rank(group):
        if group.rank == 1:
            time.sleep(1.5)
            return failure_of(group.check)[0]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        return plait.all_reduce(X, group)

    waiting, other = local_ranks(2, rank)
    assert isinstance(waiting, KeyboardInterrupt)
    assert "rank 0 failed: interrupted" in other


def test_a_forked_child_is_refused_and_does_no_harm():
    def rank(group):
        (child,) = forked(
            [lambda: (failure_of(lambda: plait.all_reduce(X, group))[0], group.close())]
        )
        return child[0], plait.all_reduce(X, group)[0, 0]

    for message, total in local_ranks(2, rank):
        assert "forked" in message
        assert total == 2


def test_nothing_is_left_after_sigkill():
    name = secrets.token_hex(8)

    def sockets():
        return Path("/proc/net/unix").read_text()

    def rank(number):
        plait.all_reduce(X, plait.Group.from_name(name, number, 2))
        os.kill(os.getpid(), signal.SIGKILL)

    def killed_while_it_listens():
        threading.Thread(target=plait.Group.from_name, args=(name, 0, 2)).start()
        while name not in sockets():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    def files():  # but those that LLVM's OpenMP, which conda's torch loads, makes for each process
        return {name for name in os.listdir("/dev/shm") if not name.startswith("__KMP")}

    before = files()
    assert forked([lambda: rank(0), lambda: rank(1)]) == [None, None]
    assert forked([killed_while_it_listens]) == [None]
    assert name not in sockets()
    assert files() == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_another_users_process_cannot_join():
    name = secrets.token_hex(8)

    def stranger():
        os.setuid(NOBODY)
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            while connection.connect_ex(f"\0plait-{name}") != 0:
                time.sleep(0.01)
            with contextlib.suppress(ConnectionError):
                connection.send(np.array([1, 2], np.int32).tobytes())
                assert socket.recv_fds(connection, 1, 1)[1] == []
        return failure_of(lambda: plait.Group.from_name(name, 1, 2, timeout=5))[0]

    def member(rank):
        time.sleep(rank)
        return plait.all_reduce(X, plait.Group.from_name(name, rank, 2))[0, 0]

    first, refusal, second = forked([lambda: member(0), stranger, lambda: member(1)])
    assert "belongs to another user" in refusal
    assert first == second == 2


def test_two_jobs_with_one_name():
    name = secrets.token_hex(8)
    results = forked([lambda: plait.Group.from_name(name, 0, 2, timeout=1)] * 2)
    assert sorted(type(result).__name__ for result in results) == ["RuntimeError", "ValueError"]
    assert any("another group is using" in str(result) for result in results)


@pytest.mark.slow
def test_a_peer_on_another_host_dies_or_never_calls():
    survivor, _ = by_hand([HERE / "remote_failures.py"], [[], []])
    assert "timed out after 1 s of waiting for rank 1" in survivor
    assert "the link to rank 1 failed" in survivor
    assert survivor.endswith("survived\n")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda group: plait.all_reduce(X, None), TypeError, "group is None"),
        (lambda group: plait.all_reduce(X.astype("f8"), group), TypeError, "x has dtype float64"),
        (lambda group: plait.reduce_scatter(X[0, 0, ...], group), ValueError, "x has shape []"),
        (lambda group: plait.all_gather(X, group, total_rows=-1), ValueError, "total_rows is -1"),
        (lambda group: plait.all_gather(X, group, out=X), ValueError, "overlaps x"),
        (
            lambda group: plait.matmul_reduce_scatter(X[0], X.T, group),
            ValueError,
            "a has shape [6]",
        ),
        (lambda group: plait.all_gather_matmul(X, X, group), ValueError, "b has shape [4, 6]"),
        (
            lambda group: plait.all_reduce(X, group, plan=plait.Plan(lag=4)),
            ValueError,
            "plan.lag is 4",
        ),
        (lambda group: plait.all_reduce(X, group, plan=(1, 1, 1)), TypeError, "plan is (1, 1, 1)"),
        (lambda group: (group.close(), plait.all_reduce(X, group)), RuntimeError, "is closed"),
        (lambda group: plait.Group.from_name("a", 2, 2), ValueError, "rank is 2"),
        (lambda group: plait.Group.from_name("a", 0, 5000), ValueError, "size is 5000"),
        (
            lambda group: plait.Group.from_name("a" * 200, 0, 1),
            ValueError,
            "expected 1 to 96 bytes",
        ),
        (lambda group: plait.Group.from_name("a", 0, 1, timeout=0), ValueError, "timeout is 0"),
        (lambda group: plait.Group.from_torch(), ValueError, "is not initialised"),
        (lambda group: plait.Group.from_torch(link="tcp"), ValueError, "link is 'tcp'"),
    ],
)
def test_bad_arguments(call, error, words):
    with (
        plait.Group.from_name("alone", 0, 1) as group,
        pytest.raises(error, match=re.escape(words)),
    ):
        call(group)
