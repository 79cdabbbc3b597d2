"""Large results reuse memory if a user asks for that, and no memory is kept otherwise."""

import ctypes
import re
from pathlib import Path

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch

MIB = 1 << 20


@pytest.fixture
def cache():
    plait.set_result_cache_size(130 * MIB)
    yield
    plait.set_result_cache_size(0)


def tensor_of(value, mib=32):
    return pt.static_post(torch.ones(1, mib * MIB // 4), torch.tensor([float(value)]))


def array_of(value, mib=32):
    return plait.static_post(np.ones((1, mib * MIB // 4), np.float32), np.float32([value]))


def resident_mib():
    ctypes.CDLL(None).malloc_trim(0)  # what malloc keeps of freed memory is not ours
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def mib_kept_by(make):
    before = resident_mib()
    for mib in range(40, 46):
        make(1, mib)
    return before, resident_mib() - before


@pytest.mark.parametrize("make", [tensor_of, array_of])
def test_nothing_is_kept_by_default(make):
    assert mib_kept_by(make)[1] <= 20


@pytest.mark.parametrize("make", [tensor_of, array_of])
@pytest.mark.parametrize(
    "give_back", [plait.release_memory, lambda: plait.set_result_cache_size(0)]
)
def test_memory_is_kept_up_to_the_limit_and_given_back(cache, make, give_back):
    before, kept = mib_kept_by(make)
    assert 80 <= kept <= 140
    give_back()
    assert resident_mib() - before <= 20


def test_the_next_result_of_that_size_takes_the_memory(cache):
    address, before = tensor_of(1).data_ptr(), resident_mib()
    array = array_of(2)
    assert resident_mib() - before <= 20
    assert array.ctypes.data == address
    assert (array == 2).all()


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor[0, 1:],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        np.from_dlpack,
        lambda tensor: torch.empty(0).set_(tensor.untyped_storage()),
        lambda tensor: array_of(1)[0, 1:],
    ],
)
def test_whatever_shares_a_results_memory_keeps_its_values(cache, hold):
    held = hold(tensor_of(1))
    tensor_of(2)
    assert (held == 1).all()


def test_a_result_in_kept_memory_has_gradients_and_can_be_written(cache):
    x = torch.ones(1, 8 * MIB, requires_grad=True)
    loss = pt.static_post(x, torch.tensor([2.0])).mul_(3).square().sum()
    tensor_of(5)
    loss.backward()
    assert (x.grad == 72).all()


def test_inference_mode_leaves_no_mark_on_the_next_result(cache):
    for is_inference in (True, False, True):
        with torch.inference_mode(is_inference):
            assert tensor_of(1).is_inference() == is_inference


def test_a_bad_size_is_named():
    with pytest.raises(ValueError, match="nbytes is -1"):
        plait.set_result_cache_size(-1)
