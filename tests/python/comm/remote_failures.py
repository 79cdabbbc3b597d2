"""Two ranks over Gloo alone. Rank 1 first fails to call, and then dies."""

import os
import signal
import time

import numpy as np
import plait
import torch.distributed

torch.distributed.init_process_group("gloo")
patient = plait.Group.from_torch(timeout=60, link="engine")
torch.distributed.barrier()
hasty = plait.Group.from_torch(timeout=1, link="engine")
x = np.ones(8, np.float32)
if patient.rank == 1:
    plait.all_reduce(x, patient)
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)
for group in (hasty, patient, patient):
    try:
        plait.all_reduce(x, group)
    except RuntimeError as error:
        print(error)
        group.close()  # while Gloo still holds its buffers
print("survived")
