"""The simulation of many workers behind `plait bench cores`."""

import itertools

import plait.torch as pt
import pytest
import torch
from plait import _core
from support import assert_same_bits


@pytest.mark.parametrize("tokens", [1, 3, 16, 100])
def test_mhc_takes_one_fork_join_and_keeps_its_bits(tokens):
    x, y = torch.randn(tokens, 4, 2100).bfloat16(), torch.randn(tokens, 2100).bfloat16()
    params = torch.randn(24, 8400) / 90, torch.randn(3), torch.randn(24)
    arguments = y, x, torch.rand(tokens, 4), torch.rand(tokens, 4, 4), *params
    results = []
    *_, fork_joins, _ = _core.simulate(64, 1, lambda: results.extend(pt.mhc_post_pre(*arguments)))
    assert fork_joins == 1
    for got, expected in zip(results, pt.mhc_post_pre(*arguments), strict=True):
        assert_same_bits(got, expected)


def test_repeats_that_differ_are_refused():
    sizes = itertools.cycle([1, 500])
    b = torch.randn(500, 500)
    with pytest.raises(ValueError, match="other work in repeat 1"):
        _core.simulate(8, 2, lambda: pt.matmul(torch.randn(next(sizes), 500), b))


def test_the_callers_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        _core.simulate(8, 3, lambda: 1 / 0)
