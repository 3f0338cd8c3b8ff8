"""A strategy of your own, which the planner weighs against the built-in ones: saving activations in bf16."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from baseline import plain_loop, show
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lean_trainer import Trainer
from lean_trainer.strategies import Cost, Setup, Strategy, register


@register
class SaveInBf16(Strategy):
    name = "save_in_bf16"
    fidelity = "standard"  # The backward pass sees rounded activations.
    conflicts = {
        "checkpointing": "both take over what autograd saves",
        "offload_activations": "both take over what autograd saves",
        "double_backward": "a rounded copy is not part of the graph",
    }

    def describe(self) -> str:
        return "activations wait for the backward pass in bf16"

    def estimate(self, cost: Cost) -> None:
        """A guess is enough. The planner tries a plan before it trusts it."""
        cost.activation_factor *= 0.6
        cost.time_factor *= 1.05

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        def pack(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
            weights = {parameter.data_ptr() for parameter in setup.model.parameters()}
            narrow = tensor.dtype is torch.float32 and tensor.ndim > 1 and tensor.data_ptr() not in weights
            return tensor.detach().to(torch.bfloat16 if narrow else tensor.dtype), tensor.dtype

        def unpack(packed: tuple[Tensor, torch.dtype]) -> Tensor:
            return packed[0].to(packed[1])

        setup.forward_contexts.append(partial(saved_tensors_hooks, pack, unpack))
        yield


torch.manual_seed(0)
blocks = (nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(8))
model = nn.Sequential(*blocks, nn.Linear(32, 4))
batches = [(torch.randn(1024, 32), torch.randint(4, (1024,)))] * 3
adamw = partial(torch.optim.AdamW, lr=1e-3)

plain = plain_loop(model, batches, lambda model, x, y: F.cross_entropy(model(x), y), adamw, torch.device("cpu"))
result = Trainer(model, "2.5MB", optimizer=adamw, device="cpu").fit(batches)

show({"plain loop": plain, "Trainer in 2.5MB": result})
