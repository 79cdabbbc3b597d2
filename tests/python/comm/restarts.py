"""Three ranks, whose groups outlive torch.distributed's and Python's own clean-up."""

import atexit
import os
import sys

import numpy as np

X = np.ones(4, np.float32)
atexit.register(lambda: print("at exit", plait.all_reduce(X, last)[0]))

import plait  # noqa: E402
from torch import distributed  # noqa: E402

rank = int(os.environ["RANK"])
for attempt, members in enumerate(([0, 1], [1, 2])):
    distributed.init_process_group(
        "gloo", f"file://{sys.argv[1]}{attempt}", rank=rank, world_size=3
    )
    some = distributed.new_group(members)  # which has the same name both times
    if rank in members:
        with plait.Group.from_torch(some, timeout=30, link="engine") as pair:
            assert plait.all_reduce(X, pair)[0] == 2
    last = plait.Group.from_torch(timeout=30, link="engine")
    if attempt == 0:
        distributed.barrier()
        distributed.destroy_process_group()
        try:
            assert plait.all_reduce(X, last)[0] == 3
        except RuntimeError as error:
            assert "timed out" not in str(error)  # noqa: PT017
