"""All that lies between two sublayers of a tensor-parallel mHC model, checked against one process.

    mpiexec -n 3 python examples/mhc_seam.py

One sublayer's last matmul is summed and scattered, each rank runs the hyper-connection on its own
tokens, and the next sublayer's first matmul gathers them again. No rank ever holds all the streams.
"""

import numpy as np
import plait
from mpi4py import MPI

TOKENS, STREAMS, DIM, HIDDEN = 50, 4, 512, 1024

random = np.random.default_rng(0)  # every rank makes the same whole model, and uses its share


def normal(*shape: int, fan_in: int = 1) -> np.ndarray:
    return random.standard_normal(shape, np.float32) / np.float32(fan_in**0.5)


hidden, x = normal(TOKENS, HIDDEN), normal(TOKENS, STREAMS, DIM)
down, up = normal(HIDDEN, DIM, fan_in=HIDDEN), normal(DIM, HIDDEN, fan_in=DIM)
params = normal(24, STREAMS * DIM, fan_in=STREAMS * DIM), normal(3), normal(24)
_, post, comb = plait.mhc_pre(x, *params)
assert comb is not None

with plait.Group.from_mpi(MPI.COMM_WORLD) as group:
    tokens, features = group.share(TOKENS), group.share(HIDDEN)
    y = plait.matmul_reduce_scatter(hidden[:, features], down[features], group)
    own = x[tokens], post[tokens], comb[tokens]
    streams, u = plait.mhc_post_pre(y, *own, *params)[:2]
    next_hidden = plait.all_gather_matmul(u, up[:, features], group, total_rows=TOKENS)

    all_y = plait.matmul(hidden, down)
    all_streams, all_u = plait.mhc_post_pre(all_y, x, post, comb, *params)[:2]
    error = max(
        np.abs(streams - all_streams[tokens]).max(initial=0),
        np.abs(next_hidden - plait.matmul(all_u, up)[:, features]).max(),
    )
    worst = plait.all_gather(np.array([error]), group).max()
    assert worst < 1e-4
    if group.rank == 0:
        print(f"{group.size} ranks are within {worst:.1e} of one process")
