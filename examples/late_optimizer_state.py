"""An encoder at batch 1 passes backward() and dies in optimizer.step(), where AdamW makes its state."""

from functools import partial

import torch
import torch.nn.functional as F
from baseline import build, plain_loop, show, start
from torch import Tensor, nn
from transformers import T5Config, T5EncoderModel

from lean_trainer import Trainer

full, device = start(__doc__)
if full:  # The encoder of Flan-T5-XL, with 1.2B parameters, on what a T4 GPU has.
    shape = {"vocab_size": 32128, "d_model": 2048, "d_ff": 5120, "d_kv": 64, "num_heads": 32, "num_layers": 24}
    length, budget = 512, int(14.76 * 2**30)
else:
    shape = {"vocab_size": 256, "d_model": 128, "d_ff": 320, "d_kv": 32, "num_heads": 4, "num_layers": 4}
    length, budget = 16, 11_500_000


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = T5EncoderModel(T5Config(**shape, feed_forward_proj="gated-gelu", use_cache=False))
        self.head = nn.Linear(shape["d_model"], 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoder(input_ids=ids).last_hidden_state.mean(dim=1))


def loss(model: nn.Module, ids: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(model(ids), label)


model = build(Classifier, device)
batches = [(torch.randint(shape["vocab_size"], (1, length)), torch.randint(2, (1,))) for _ in range(3)]
adamw = partial(torch.optim.AdamW, lr=1e-5)

unlimited = plain_loop(model, batches, loss, adamw, device)
limited = plain_loop(model, batches, loss, adamw, device, limit=budget)
result = Trainer(model, budget, optimizer=adamw, device=device).fit(batches)

show({"plain loop": unlimited, "plain loop in the budget": limited, "Trainer in the budget": result})
print(f"\n{result.memory}")
