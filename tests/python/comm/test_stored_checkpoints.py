"""The distributed checkpoints that earlier releases wrote still load, and training goes on."""

import pytest
import torch
from commands import ROOT
from launching import torch_ranks
from stored_checkpoint import build, state_of, train_one_step
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.testing import assert_close

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_training_goes_on_with_another_number_of_ranks(release):
    folder = ROOT / "tests" / "releases" / release

    def job(rank):
        model, optimiser = build(seed=2)
        state = state_of(model, optimiser)
        checkpoint.load(state, checkpoint_id=folder / "distributed")
        set_state_dict(
            model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"]
        )
        return train_one_step(model, optimiser)

    expected = torch.load(folder / "distributed.pt")
    assert_close(torch_ranks(3, job, "plait"), [[expected]] * 3)
