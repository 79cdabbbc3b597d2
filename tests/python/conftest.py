import os
import subprocess

import pytest
import torch
from hypothesis import settings

os.environ["PLAIT_TUNING"] = os.devnull  # not the user's own
# Inductor's pool of compilers, and its trials of each instruction set, outlast our small graphs.
# Without those trials it must use no vectors, as conda's torch cannot link them.
os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_and_restore_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite the lists in tests/interface")
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="where the tests make their tensors",
    )


@pytest.fixture(autouse=True)
def _use_device(request):
    if request.config.getoption("--device") == "cpu":
        yield
        return
    if request.node.get_closest_marker("host_only"):
        pytest.skip("it is about host memory or CPU threads")
    with torch.device("cuda"):
        yield


@pytest.fixture
def two_hosts():
    """Network namespaces, joined by a cable whose ends are both called `wire`."""
    names = [f"plait{os.getpid()}-{end}" for end in range(2)]

    def ip(arguments, check=True):
        subprocess.run(["ip", *arguments.split()], check=check, capture_output=True)

    try:
        ip(f"netns add {names[0]}")
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"this user cannot make network namespaces: {error}")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for end, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{end + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)
