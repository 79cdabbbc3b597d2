import os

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
