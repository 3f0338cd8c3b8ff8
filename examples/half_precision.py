""".half() seems to save nothing, one layer should stay in fp32, and another is a custom autograd.Function."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from baseline import build, clean_slate, context_bytes, plain_loop, show, size, start
from torch import Tensor, nn

from lean_trainer import Trainer
from lean_trainer.strategies import Half

full, device = start(__doc__)
width, depth, rows, budget = (2048, 8, 16384, "10GB") if full else (16, 4, 512, "1.2MB")


class Product(torch.autograd.Function):
    """Written with no thought of autocast, under which its backward fails in a plain loop."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.mm(weight.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad.mm(weight), grad.t().mm(x)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(Product.apply(self.norm(x), self.up.weight)))


def network() -> nn.Module:
    model = nn.Sequential(*(Block() for _ in range(depth)))
    model.add_module("head", nn.Linear(width, 10))
    return model


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x.to(model.head.weight.dtype)).float(), y)


def why_nvidia_smi_does_not_fall(model: nn.Module) -> None:
    """The fp32 weights that .half() frees go to the allocator's cache, and the driver still counts that."""
    clean_slate()
    for name, change in (("cuda", nn.Module.cuda), ("half", nn.Module.half)):
        change(model)
        tensors, reserved, context = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), context_bytes()
        parts = f"tensors {size(tensors)} + cache {size(reserved - tensors)} + context {size(context)}"
        print(f"After .{name}(): {parts} = {size(reserved + context)}")


model = build(network, device)
batches = [(torch.randn(rows, width), torch.randint(10, (rows,)))] * 3
adamw = partial(torch.optim.AdamW, lr=1e-5 if full else 1e-2)
if full:
    why_nvidia_smi_does_not_fall(copy.deepcopy(model))

fp32 = plain_loop(model, batches, loss, adamw, device)
halved = plain_loop(model, batches, loss, adamw, device, wrap=nn.Module.half)
result = Trainer(model, budget, optimizer=adamw, strategies=[Half(keep=["head"])], device=device).fit(batches)

show({"plain loop": fp32, "plain loop after .half()": halved, f"Trainer in {budget}": result})
print(f"\n{result.memory}")
