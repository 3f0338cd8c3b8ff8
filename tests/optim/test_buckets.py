"""A weight that is too large for one bucket is updated in parts, each of them once."""

import torch
import torch.nn.functional as F
from support import compare_on, flat, values
from torch import nn


def test_all_rows_are_updated_when_a_small_neighbour_gets_no_gradient(pretend_gpu):
    def loss(model, batch):
        return F.mse_loss(F.linear(batch[0], model.weight, model.bias if batch[2].item() else None), batch[1])

    # The weight's first part leaves room in its bucket for the bias.
    batches = [(torch.randn(4, 4000), torch.randn(4, 48), torch.tensor([step < 1])) for step in range(4)]
    compare_on("cpu", nn.Linear(4000, 48), batches, ["step_in_backward"], loss=loss, fidelity="exact")


def test_a_short_last_part_of_packed_state(pretend_gpu):
    # Parts start on a block of the state, so the last two would fit in one bucket.
    compare_on("cpu", flat(200, 8), values(4, 200), ["state_8bit", "step_in_backward"])
