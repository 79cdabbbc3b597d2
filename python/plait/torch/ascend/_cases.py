"""The cases that `plait check --device npu` runs, against the plain definitions in float64."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plait._variant import Variant, fields_of
from plait.torch._operators import plain
from plait.torch._operators.library import as_tuple
from plait.torch._operators.routes import DTYPES

# B, S, D and N: rows of one value, ragged ones, and more streams than a tile has.
_STATIC = [
    (2, 8, 1, 4),
    (2, 8, 7, 4),
    (2, 8, 15, 4),
    (1, 64, 128, 4),
    (4, 1, 256, 4),
    (4, 32, 128, 1),
    (4, 32, 128, 2),
    (32, 16, 64, 4),
    (2, 8, 2048, 4),
    (2, 512, 64, 4),
    (2, 1, 33, 11),
    (0, 3, 5, 2),
]
_WIDE_EPS = Variant(
    eps=0.01,
    rms_eps=0.5,
    comb="sinkhorn_by_target",
    pre_omits_eps=True,
    rms_eps_is_outside=True,
    comb_limit=1.5,
)
# Tokens, n, D and the variant.
_DYNAMIC = [
    (5, 4, 1100, Variant()),
    (1, 3, 7, Variant.named("paper")),
    (3, 4, 64, Variant.named("hy4")),
    (2, 16, 33, _WIDE_EPS),
]
# M, K and N.
_PRODUCTS = [(16, 1024, 16), (1, 1500, 24), (67, 130, 300), (3, 0, 5)]


def cases(dtype: torch.dtype) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """Each one's operator, label and arguments."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    for batch, length, width, n in _STATIC:
        x, h = normal(batch * n, length, width), normal(n, n, dtype=torch.float32)
        label = f"B={batch} S={length} D={width} N={n}"
        yield "static_pre", label, (x, h[0])
        yield "static_post", label, (x[:batch], h[0])
        yield "static_res", label, (x, h)
    for tokens, n, width, variant in _DYNAMIC:
        x, post = normal(tokens, n, width), normal(tokens, n)
        label = f"tokens={tokens} n={n} D={width}"
        has_comb = variant.comb != "identity"
        rows = n * (2 + n * has_comb)
        fn = normal(rows, n * width, dtype=torch.float32) / math.sqrt(n * width)
        yield "mhc_mix", label, (x, post)
        comb = normal(tokens, n, n) if has_comb else None
        yield "mhc_post", label, (normal(tokens, width), x, post, comb)
        yield "mhc_weights", label, (x, fn, normal(2 + has_comb), normal(rows), variant)
    for m, k, n in _PRODUCTS:
        for layout in ("NN", "NT", "TN", "TT"):
            a = normal(k, m).T if layout[0] == "T" else normal(m, k)
            b = normal(n, k).T if layout[1] == "T" else normal(k, n)
            bias = normal(n) if layout == "NT" else None
            yield "matmul", f"M={m} K={k} N={n} {layout}", (a, b, bias)


def run_case(launchers: Any, name: str, arguments: tuple[Any, ...], device: str) -> tuple[Any, ...]:
    def convert(argument: Any) -> Any:
        if isinstance(argument, Variant):
            return fields_of(argument)
        return None if argument is None else argument.to(device)

    defaults = {"out_dtype": 0, "split_k": 0} if name == "matmul" else {}
    return as_tuple(getattr(launchers, name)(*map(convert, arguments), **defaults))


def _error(got: Tensor, expected: Tensor) -> float:
    """As a share of what is allowed: one unit in the last place, and fp32's sums."""
    if got.shape != expected.shape or got.numel() == 0:
        return 0 if got.shape == expected.shape else math.inf
    largest = expected.abs().max().clamp(min=1e-3)
    allowed = torch.finfo(got.dtype).eps * expected.abs() + 5e-5 * largest
    return float(((got.cpu().double() - expected).abs() / allowed).nan_to_num(math.inf).max())


def check(launchers: Any, device: str) -> list[tuple[str, str, float]]:
    """Each case's operator and label, and its error as a share of what is allowed."""
    results = []
    for dtype in filter(None, DTYPES):
        for name, label, arguments in cases(dtype):
            wide = [each.double() if isinstance(each, Tensor) else each for each in arguments]
            pairs = zip(
                run_case(launchers, name, arguments, device),
                as_tuple(getattr(plain, name)(*wide)),
                strict=True,
            )
            error = max(_error(got, expected) for got, expected in pairs if expected is not None)
            results.append((name, f"{dtype} {label}", error))
    return results
