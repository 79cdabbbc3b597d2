"""Registers "plait" as a back end of torch.distributed."""

from torch import distributed

if distributed.is_available():
    from plait.torch._distributed.backend.process_group import PlaitProcessGroup

    distributed.Backend.register_backend("plait", PlaitProcessGroup, devices=["cpu"])
