"""A wide network takes more memory under autocast, which keeps a 16-bit copy of each weight."""

from functools import partial

import torch
import torch.nn.functional as F
from baseline import build, plain_loop, show, start
from torch import Tensor, nn

from lean_trainer import Trainer

full, device = start(__doc__)
width, depth, rows, budget = (8192, 8, 256, "4GB") if full else (256, 4, 2, "1.7MB")


def network() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)))


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(model(x).float(), y)


model = build(network, device)
batches = [(torch.randn(rows, width), torch.randn(rows, width))] * 3
sgd = partial(torch.optim.SGD, lr=1.0)

fp32 = plain_loop(model, batches, loss, sgd, device)
autocast = plain_loop(model, batches, loss, sgd, device, autocast=torch.bfloat16)
result = Trainer(model, budget, optimizer=sgd, device=device).fit(batches)

show({"plain loop": fp32, "plain loop under autocast": autocast, f"Trainer in {budget}": result})
print(f"\n{result.memory}")
