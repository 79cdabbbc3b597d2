"""Arrays that are not plain memory get their own library's rules, or a clear error."""

import copy
import ctypes
import io
import pickle
import re

import numpy as np
import plait
import plait.torch as pt
import pytest
import torch
from support import DTYPES, assert_same_bits, make_inputs, make_params

EYE = torch.eye(3)


@pytest.mark.parametrize("left", [0, 280])
@pytest.mark.parametrize(
    "call",
    [
        lambda w: pt.matmul(EYE, w),
        lambda w: pt.matmul(EYE, EYE, out=w),
        lambda w: pt.matmul(EYE.clone().requires_grad_(), w),
        lambda w: pt.mhc_mix(w, EYE[0]),
        pt.prepare,
    ],
)
def test_a_view_of_storage_that_has_been_freed(call, left):
    flat = torch.ones(4096)
    view = flat[64:73].view(3, 3)
    flat.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match=f"needs 292 bytes of storage, but .* resized to {left}"):
        call(view)


def test_the_numpy_functions_refuse_freed_storage_too():
    flat = torch.ones(4096)
    view = flat[64:73].view(3, 3)
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="b needs 292 bytes of storage"):
        plait.matmul(EYE, view)


def test_lazy_zeros_and_lazy_copies():
    assert torch.equal(pt.matmul(EYE, torch._efficientzerotensor((3, 3))), torch.zeros(3, 3))
    original = torch.zeros(3, 3)
    assert torch.equal(pt.matmul(EYE, EYE, out=torch._lazy_clone(original)), EYE)
    assert not original.any()


def test_a_negated_view_as_out():
    out = torch.zeros(3, 3, dtype=torch.cfloat).conj().imag
    assert pt.matmul(EYE, EYE, out=out) is out
    assert torch.equal(out, EYE)
    arguments = (*make_inputs([3], 4, 8, torch.float32), *make_params(4, 8))
    out = torch.zeros(3, 4, 8, dtype=torch.cfloat).conj().imag
    got = pt.mhc_post_pre(*arguments, out=out)
    assert_same_bits([result.resolve_neg() for result in got], pt.mhc_post_pre(*arguments))


def wrong_shapes():
    y, x, post, comb = make_inputs([3], 4, 8, torch.float32)
    params, head, h = make_params(4, 8), make_params(4, 8, head=True), torch.ones(3, 3)
    for function, arguments in [
        (pt.matmul, (y, torch.ones(8, 5), torch.ones(5))),
        (pt.mhc_post_pre, (y, x, post, comb, *params)),
        (pt.mhc_weights, (x, *params)),
        (pt.mhc_head, (x, *head)),
        (pt.mhc_mix, (x, post)),
        (pt.static_pre, (x, h[0])),
        (pt.static_res, (x, h)),
    ]:
        for index, argument in enumerate(arguments):
            longer = torch.cat([argument, argument[:1]])
            if index > 0 or function not in (pt.matmul, pt.mhc_weights, pt.mhc_head):
                yield function, (*arguments[:index], longer, *arguments[index + 1 :])
    yield pt.sinkhorn, (y,)
    yield pt.static_post, (y, h)
    yield lambda *a: pt.matmul(*a[:2], out=a[2]), (h, h, y)


@pytest.mark.parametrize(("function", "arguments"), list(wrong_shapes()))
def test_meta_tensors_are_refused_where_real_ones_are(function, arguments):
    for device in ("cpu", "meta"):
        with pytest.raises(ValueError, match=r"has shape|rows"):
            function(*(argument.to(device) for argument in arguments))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_settles_a_products_mixed_types(compiled):
    a, b = torch.randn(4, 8).bfloat16(), torch.randn(8, 5, requires_grad=True)
    matmul = (
        torch.compile(pt.matmul, fullgraph=True, backend="aot_eager") if compiled else pt.matmul
    )
    with torch.autocast("cpu"), pt.Group.from_name("alone", 0, 1) as group:
        got, expected = matmul(a, b), torch.matmul(a, b)
        assert_same_bits(pt.matmul_all_reduce(a, b, group), got)
        assert pt.matmul(a.float(), b).dtype == torch.float32
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), b) for y in (got, expected)))
    with pytest.raises(TypeError, match="b has dtype fp32"):
        pt.matmul(a, b)
    with torch.autocast("cpu", torch.float16):  # a compiled graph does not keep the earlier type
        assert matmul(a, b).dtype == torch.float16


@pytest.mark.parametrize("dtype", DTYPES)
def test_prepared_weights_can_be_pickled(dtype):
    a, b = torch.randn(2, 5).to(dtype), torch.randn(7, 5).to(dtype).T
    file = io.BytesIO()
    torch.save(pt.prepare(b), file)
    from_torch = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    stored = pickle.dumps(plait.prepare(b))
    assert b"torch" not in stored
    for twin in (from_torch, pickle.loads(stored), copy.copy(pt.prepare(b))):
        assert_same_bits(pt.matmul(a, twin), pt.matmul(a, b))


def test_numpy_numbers_are_numbers():
    variant = pt.Variant(iterations=np.int32(3), eps=np.float32(1e-6))
    connection = pt.HyperConnection(
        np.int64(8), np.uint8(4), variant=variant, norm=True, norm_eps=np.float32(0.5)
    )
    x = pt.expand_streams(torch.ones(2, 8), np.int64(4))
    assert connection(x, torch.tanh).tensor().shape == (2, 4, 8)


class Managed(ctypes.Structure):
    """The start of DLPack's versioned tensor."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class Exporter:
    def __init__(self, is_versioned=True, **fields):
        self.array, self.is_versioned, self.fields = torch.eye(3), is_versioned, fields

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        if options and not self.is_versioned:
            raise TypeError("unexpected keyword")
        capsule = self.array.__dlpack__(**options)
        pointer_of = ctypes.PYFUNCTYPE(ctypes.POINTER(Managed), ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        for name, value in self.fields.items():
            setattr(pointer_of(capsule, b"dltensor_versioned").contents, name, value)
        return capsule


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"flags": 1}, "it is read-only"),
        ({"flags": 2}, "it exports only copies"),
        ({"is_versioned": False}, "its DLPack is older than 1.0"),
    ],
)
def test_a_capsule_that_may_be_read_but_not_written(options, words):
    exporter = Exporter(**options)
    np.testing.assert_array_equal(plait.matmul(exporter, EYE), EYE)
    with pytest.raises(ValueError, match=re.escape(f"out cannot be written: {words}")):
        plait.matmul(2 * EYE, EYE, out=exporter)
    assert exporter.array._use_count() == 1  # every capsule has been released


def test_a_later_dlpack_is_refused():
    with pytest.raises(ValueError, match="a has DLPack version 2; expected 1"):
        plait.matmul(Exporter(major=2), EYE)
