"""The model whose distributed checkpoints are in tests/releases."""

import plait.torch as pt
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict


def build(seed):
    """Five hidden features, so that two ranks have uneven shares."""
    torch.manual_seed(seed)
    group, up, down = pt.Group.from_torch(), nn.Linear(4, 5), nn.Linear(5, 4)
    model = nn.Sequential(
        pt.ColumnParallelLinear(up, group), nn.Tanh(), pt.RowParallelLinear(down, group)
    )
    return model, torch.optim.Adam(model.parameters(), 0.1)


def state_of(model, optimiser):
    return dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))


def train_one_step(model, optimiser):
    """Returns what the model then gives, which depends on its weights and on Adam's moments."""
    x = torch.arange(12.0).view(3, 4).sin()
    model(x).square().sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    return model(x).detach()
