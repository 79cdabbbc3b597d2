"""Whatever a peer does, a rank gets an error that names it, and never hangs."""

import contextlib
import os
import re
import secrets
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import plait
import pytest
from launching import HERE, by_hand, forked, local_ranks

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

    files = set(os.listdir("/dev/shm"))
    assert forked([lambda: rank(0), lambda: rank(1)]) == [None, None]
    assert forked([killed_while_it_listens]) == [None]
    assert name not in sockets()
    assert set(os.listdir("/dev/shm")) == files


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
