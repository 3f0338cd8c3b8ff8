"""Under autocast, ten inner steps with create_graph=True keep ten 16-bit copies of one large input."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from baseline import clean_slate, plain_loop, show, start
from torch import Tensor, nn

from lean_trainer import Trainer
from lean_trainer.strategies import Autocast

full, device = start(__doc__)
rows, width, budget = (65536, 4096, "4GB") if full else (1024, 128, "0.5MB")


def scaled_by_hand(loss: Tensor, weight: Tensor, scale: float = 1024.0) -> tuple[Tensor]:
    return (torch.autograd.grad(loss * scale, weight, create_graph=True)[0] / scale,)


def outer_loss(model: nn.Module, x: Tensor, y: Tensor, grad: Callable = scaled_by_hand) -> Tensor:
    weight = model.weight
    for _ in range(10):
        (slope,) = grad(F.mse_loss(F.linear(x, weight).float(), y), weight)
        weight = weight - 0.02 * slope
    return F.mse_loss(F.linear(x, weight).float(), -y)


class MetaLearner(Trainer):
    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return outer_loss(self.model, *batch, grad=self.grad)  # self.grad follows the dynamic loss scale.

    def on_before_optimizer_step(self) -> None:
        gradients.append(self.model.weight.grad.to("cpu", copy=True))


model = nn.Linear(width, 1, bias=False)
batches = [(torch.randn(rows, width), torch.randn(rows, 1))] * 3
sgd = partial(torch.optim.SGD, lr=0.1)
(expected,) = torch.autograd.grad(outer_loss(model, *batches[0]), model.weight)

fp32 = plain_loop(model, batches, outer_loss, sgd, device)
fp16 = plain_loop(model, batches, outer_loss, sgd, device, autocast=torch.float16)

gradients: list[Tensor] = []
result = MetaLearner(copy.deepcopy(model), budget, optimizer=sgd, device=device).fit(batches)

clean_slate()
gradients.clear()
required = MetaLearner(model, optimizer=sgd, strategies=[Autocast(torch.float16)], device=device).fit(batches)
error = float((gradients[0] - expected).norm() / expected.norm())

show({"plain loop": fp32, "plain loop in fp16": fp16, f"Trainer in {budget}": result, "Trainer, fp16 asked": required})
print(f"\nIn fp16, the trainer's outer gradient is {error:.2%} from the fp32 one.")
print(f"\n{required.memory}")
