"""How the library behaves in a process: imports, threads, forks and memory."""

import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plait
import pytest
import torch
from commands import run
from support import make_inputs, make_params, run_python, to_numpy

pytestmark = pytest.mark.slow


def test_plait_imports_nothing_slow():
    slow = "{'torch', 'ml_dtypes', 'matplotlib'}"
    assert run_python(f"import plait.cli, sys; print({slow} & set(sys.modules))") == "set()\n"


def test_bfloat16_results_need_no_import_of_ml_dtypes():
    product = "plait.matmul(*torch.ones(2, 3, 3).bfloat16(), out_dtype='bfloat16')"
    assert run_python(f"import plait, torch; print({product}.dtype)") == "bfloat16\n"


def test_any_dlpack_array_is_accepted():
    x, h = torch.randn(4, 6).bfloat16(), torch.randn(4, 4)
    expected = plait.static_res(to_numpy(x), to_numpy(h))
    np.testing.assert_array_equal(plait.static_res(x, h), expected)
    assert plait.static_res(x, h, out=x) is x
    np.testing.assert_array_equal(to_numpy(x), expected)


def test_what_dlpack_would_lose_is_refused():
    class Copying:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            return np.ones((4, 6), np.float32).__dlpack__(**options)

    h = np.ones((4, 4), np.float32)
    assert (plait.static_res(Copying(), h) == 4).all()
    with pytest.raises(ValueError, match="out cannot be written: it exports only copies"):
        plait.static_res(Copying(), h, out=Copying())
    with pytest.raises(ValueError, match="x is a negated view"):
        plait.static_res(torch.ones(4, 6, dtype=torch.cfloat).conj().imag, h)
    with pytest.raises(TypeError, match="h is of type MaskedArray"):
        plait.static_res(h, np.ma.masked_equal(h, 1))


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30,
    reason="it needs 6 GB of memory",
)
def test_more_than_2_to_the_31_elements():
    tokens, dim = 2**17 + 1, 4096
    y = np.broadcast_to((np.arange(tokens)[:, None] % 101).astype(np.float16), (tokens, dim))
    x = plait.static_post(y, np.float32([1, 2, 4, 8])).reshape(tokens, 4, dim)
    assert x.size > 2**31
    ones = np.broadcast_to(np.float32(1), (tokens, 4))
    u = plait.mhc_mix(plait.mhc_post(y, x, ones, None, out=x), ones)
    for column in (0, -1):
        np.testing.assert_array_equal(u[:, column], 19 * y[:, 0])
    sums = plait.matmul(x, np.ones((dim, 1), np.float16), out_dtype=np.float32)
    np.testing.assert_array_equal(sums[:, 3, 0], x[:, 3, 0].astype(np.float32) * dim)


def test_the_default_variant_is_deepseeks():
    assert plait.Variant() == plait.Variant.named("deepseek_v4")


def test_prepared_weights_are_a_snapshot_and_plain_ones_are_never_cached():
    x, (fn, *rest) = torch.randn(4, 64).numpy(), map(to_numpy, make_params(4, 64))
    prepared, before = plait.prepare(fn), plait.mhc_pre(x, fn, *rest)[0]
    fn *= -1
    np.testing.assert_array_equal(plait.mhc_pre(x, prepared, *rest)[0], before)
    after = plait.mhc_pre(x, fn, *rest)[0]
    np.testing.assert_array_equal(after, plait.mhc_pre(x, fn.copy(), *rest)[0])
    assert (after != before).any()


def test_calls_from_many_threads():
    arguments = [to_numpy(t) for t in (*make_inputs([9], 4, 2048), *make_params(4, 2048))]
    expected = plait.mhc_post_pre(*arguments)[1].tobytes()
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda _: plait.mhc_post_pre(*arguments)[1].tobytes(), range(200))
    assert set(results) == {expected}


def test_the_pool_survives_fork():
    source = """
        import os, numpy as np, plait
        call = lambda: plait.static_pre(np.ones((4, 1 << 18), "f4"), np.ones(4, "f4")).min()
        call()
        if os.fork() == 0:
            os._exit(int(call()) + 10 * (len(os.listdir("/proc/self/task")) >= 3))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(source, PLAIT_NUM_THREADS="3") == "14\n"


def test_threads_follow_affinity():
    source = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import plait
        print(plait.get_num_threads())
    """
    assert run_python(source, PLAIT_NUM_THREADS="") == "1\n"


def test_a_daemon_thread_may_be_inside_a_call_at_exit():
    source = """
        import threading, time, numpy as np, plait
        a, group = np.ones((256, 256), np.float32), plait.Group.from_name("daemon", 0, 1)
        def repeat(call):
            while True: call()
        for call in (
            lambda: plait.matmul(a, a),
            lambda: plait.matmul_all_reduce(a, a, group),
            lambda: plait.tune("matmul", (8, 8, 8), save=False, progress=lambda done: None),
            lambda: plait.Group.from_name("nobody comes", 0, 2),
        ):
            threading.Thread(target=repeat, args=(call,), daemon=True).start()
        time.sleep(0.2)
    """
    run_python(source)


@pytest.mark.parametrize("first", ["plait", "torch"])
def test_any_order_of_imports_and_no_compiler_among_them(first):
    """Under conda, torch needs a newer C++ runtime than the system's."""
    source = f"import {first}, plait.torch, sys; print('torch._dynamo' in sys.modules)"
    assert run_python(source) == "False\n"


def test_the_interpreters_own_libraries_come_before_the_systems():
    """A RUNPATH would hide the folder in which conda keeps its C++ runtime."""
    entries = run("readelf", "--dynamic", plait._core.__file__)
    assert ("(RPATH)" in entries, "(RUNPATH)" in entries) == (True, False)


def growth_in_kib(source, **environment):
    """How much higher the memory's peak is in `call(50000)` than in `call(1000)`.

    It reads the peak of this process alone: `ru_maxrss` would start from its parent's.
    """
    measuring = """
        import re
        def peak(tokens):
            call(tokens)
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        few = peak(1000)
        print(peak(50000) - few)
    """
    return int(run_python(textwrap.dedent(source) + textwrap.dedent(measuring), **environment))


def test_growth_can_be_seen():
    source = "call = lambda tokens: b'x' * (tokens * 128)"
    assert 5000 < growth_in_kib(source) < 7000


@pytest.mark.parametrize("step", [1, 2])
def test_scratch_memory_does_not_grow_with_the_tokens(step):
    source = f"""
        import numpy as np, plait
        fn = np.ones((8, 4096), "f4")  # one for both calls: its alignment decides on a copy
        def call(tokens):
            x = np.broadcast_to(np.ones((4, 1024 * {step}), "f4")[:, ::{step}], (tokens, 4, 1024))
            if {step} == 2:  # every token its own, so that each must be staged
                memory = np.ones(8192 + tokens, "f4")
                x = np.lib.stride_tricks.as_strided(memory, x.shape, (4, 8192, 8))
            plait.mhc_weights(x, fn, np.ones(2, "f4"), np.ones(8, "f4"), variant="hy4")
    """
    results_and_slack_kib = 50000 * 36 // 1024 + 1024  # 128 bytes of scratch a token would show
    assert growth_in_kib(source, PLAIT_NUM_THREADS="2") < results_and_slack_kib


@pytest.mark.parametrize(
    "product",
    [
        "plait.matmul(odd, w)",
        "plait.matmul(w.T, odd[0].T)",
        "plait.matmul_all_reduce(odd, w, group)",
        "plait.all_gather_matmul(odd, w, group)",
    ],
)
def test_a_product_never_copies_a_whole_operand(product):
    source = f"""
        import numpy as np, plait
        group, w = plait.Group.from_name("alone", 0, 1), np.ones((2048, 1), "f4")
        def call(tokens):
            memory = np.ones(8192 + 2 * tokens, "f4")
            odd = np.lib.stride_tricks.as_strided(memory, (2, tokens, 2048), (4, 8, 8))
            {product}
    """
    assert growth_in_kib(source, PLAIT_NUM_THREADS="2") < 16 << 10  # a copy has 400 MB or more


def test_scratch_for_weight_gradients_does_not_grow_with_the_tokens():
    source = """
        import torch, plait.torch as pt
        params = [torch.ones(shape, requires_grad=True) for shape in ((8, 4096), (2,), (8,))]
        def call(tokens):
            x = torch.ones(4, 1024).expand(tokens, 4, 1024)
            pre = pt.mhc_weights(x, *params, variant="hy4")[0]
            pre.backward(torch.ones(4).expand_as(pre))
    """
    assert growth_in_kib(source) < 50000 * (32 + 36) // 1024 + 1024  # results, saved, and slack
