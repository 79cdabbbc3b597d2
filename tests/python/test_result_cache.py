"""Large results reuse memory, and are ordinary arrays and tensors all the same."""

import re
from pathlib import Path

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from plait.torch import _private

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_cache():
    plait.release_memory()
    yield
    plait.set_result_cache_size(512 * MIB)
    plait.release_memory()


def tensor_of(value, mib=2):
    return pt.static_post(torch.ones(1, mib * MIB // 4), torch.tensor([float(value)]))


def array_of(value, mib=2):
    return plait.static_post(np.ones((1, mib * MIB // 4), np.float32), np.float32([value]))


def resident_mib():
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


@pytest.mark.parametrize("make", [tensor_of, array_of])
def test_memory_is_kept_up_to_the_limit_and_given_back(make):
    make(1)
    before = resident_mib()
    plait.set_result_cache_size(130 * MIB)
    for mib in range(40, 46):  # beyond what malloc keeps
        make(1, mib)
    assert 80 <= resident_mib() - before <= 140
    plait.release_memory()
    assert resident_mib() - before <= 20


def test_a_reused_tensor_is_like_a_new_one():
    first = tensor_of(1)
    storage, address = id(first.untyped_storage()), first.data_ptr()
    del first
    second = tensor_of(2)
    assert (id(second.untyped_storage()), second.data_ptr()) == (storage, address)
    assert second._base is None
    assert not _private.was_written(second)
    assert second.untyped_storage().nbytes() == second.nbytes
    assert second.resize_(2, MIB)[0, 7] == 2
    second.untyped_storage().resize_(0)
    del second
    assert (tensor_of(3) == 3).all()


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor[0, 1:],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        np.from_dlpack,
        torch._lazy_clone,
        lambda tensor: torch.empty(0).set_(tensor.untyped_storage()),
    ],
)
def test_whatever_shares_a_tensors_memory_keeps_its_values(hold):
    held = hold(tensor_of(1))
    tensor_of(2)
    assert (held == 1).all()


def test_a_storage_or_a_graph_alone_keeps_the_values():
    storage = tensor_of(1).untyped_storage()
    weight = torch.ones((), requires_grad=True)
    loss = (tensor_of(2) * weight).mean()
    tensor_of(3)
    loss.backward()
    assert weight.grad == 2
    assert (torch.empty(0).set_(storage) == 1).all()


@pytest.mark.parametrize("change", [torch.Tensor.share_memory_, torch.Tensor.numpy])
def test_memory_that_was_shared_or_lent_is_not_reused(change):
    change(tensor_of(1))
    result = tensor_of(2)
    assert not result.is_shared()
    assert result.untyped_storage().resizable()


def test_inference_mode_leaves_no_mark_on_the_next_result():
    for is_inference in (True, False, True):
        with torch.inference_mode(is_inference):
            assert tensor_of(1).is_inference() == is_inference


def test_a_reused_array_owns_its_data():
    array_of(1)
    array = array_of(2)
    view = array[0, 1:]
    assert array.flags.owndata
    del array
    other = array_of(3)
    assert (view == 2).all()
    other.resize((2, MIB))
    assert other[0, 7] == 3


def test_a_bad_size_is_named():
    with pytest.raises(ValueError, match="nbytes is -1"):
        plait.set_result_cache_size(-1)
