"""What each rank checks of the operators. As a program, it does so under a launcher."""

import hashlib
import itertools
import os
import sys

import ml_dtypes
import numpy as np
import plait

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
# Leading axes, N and K.
SHAPES = [((1,), 70, 33), ((37,), 288, 530), ((5, 3), 17, 8), ((0,), 4, 4), ((9,), 5, 0)]


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def tree(parts):
    """Neighbours first, then neighbouring pairs, and so on."""
    parts = [part.astype(np.float32) for part in parts]
    while len(parts) > 1:
        pairs = itertools.zip_longest(parts[::2], parts[1::2])
        parts = [a if b is None else a + b for a, b in pairs]
    return parts[0]


def same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def check_shape(group, lead, n, k, dtype, plan):
    ranks, share = range(group.size), group.share(lead[0])
    every_a = [normal(rank, (*lead, k), dtype) for rank in ranks]
    every_b = [normal(100 + rank, (k, n), dtype) / dtype(k**0.5 or 1) for rank in ranks]
    bias = normal(200, n, dtype)
    a, b = every_a[group.rank], every_b[group.rank]
    if plan is not None:  # and other layouts
        a, b = np.asfortranarray(a), np.asfortranarray(b)

    summed = tree(every_a).astype(dtype)
    same_bits(plait.all_reduce(a, group, plan=plan), summed)
    same_bits(plait.reduce_scatter(a, group, plan=plan), summed[share])
    out = np.zeros_like(a)
    plait.all_gather(summed[share], group, total_rows=lead[0], out=out, plan=plan)
    same_bits(out, summed)
    same_bits(plait.all_gather(a, group, plan=plan), np.concatenate(every_a))

    partials = [plait.matmul(*pair, out_dtype="f4") for pair in zip(every_a, every_b, strict=True)]
    expected = tree(partials) + bias.astype("f4")
    total = plait.matmul_all_reduce(a, b, group, bias=bias, plan=plan)
    same_bits(total, expected.astype(dtype))
    exact = sum(a.astype("f8") @ b.astype("f8") for a, b in zip(every_a, every_b, strict=True))
    np.testing.assert_allclose(total.astype("f8"), exact + bias.astype("f8"), rtol=2**-8, atol=1e-4)
    out = np.zeros_like(expected[share], order="C" if plan is None else "F")
    plait.matmul_reduce_scatter(a, plait.prepare(b), group, bias=bias, out=out, plan=plan)
    same_bits(out, expected[share])

    product, gathered = plait.all_gather_matmul(
        summed[share], b, group, bias=bias, total_rows=lead[0], return_gathered=True, plan=plan
    )
    same_bits(gathered, summed)
    same_bits(product, plait.matmul(summed, b, bias))
    return total


def check_operators(group):
    """Returns a digest of results that every rank gets."""
    digest = hashlib.sha256()
    for (lead, n, k), dtype in itertools.product(SHAPES, DTYPES):
        for plan in (None, plait.Plan(16, 100, 3)):
            plait.set_num_threads(1 + (group.rank + (plan is None)) % 3)
            digest.update(check_shape(group, lead, n, k, dtype, plan).tobytes())
    return digest.hexdigest()


def main(engine, *links):
    """Rank 0 prints the hosts and the digest. The links are given to the ranks in turn."""
    if engine == "mpi":
        from mpi4py import MPI

        link = links[MPI.COMM_WORLD.rank % len(links)]
        group = plait.Group.from_mpi(MPI.COMM_WORLD, timeout=60, link=link)
    else:
        import torch.distributed

        torch.distributed.init_process_group("gloo")
        group = plait.Group.from_torch(timeout=60, link=links[int(os.environ["RANK"]) % len(links)])
    with group:
        digest = check_operators(group)
        large = np.full(5_000_000, group.rank, np.float32)  # more than the buffers hold
        assert (plait.all_reduce(large, group, out=large) == sum(range(group.size))).all()
    if engine == "torch":
        torch.distributed.destroy_process_group()
    if group.rank == 0:
        print(f"hosts {group.hosts} digest {digest}")


if __name__ == "__main__":
    main(*sys.argv[1:])
