"""Trains a job whose batch cannot be split, or whose loss needs all logits, inside a small budget.

python examples/benchmarks/fits.py dpo    # or distil, long, lora8b-long, embed
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import lean
import torch
import torch.nn.functional as F
import transformers
from driver import watching
from loop import RATE
from table import gigabytes
from torch import Tensor, nn
from weights import build_quickly
from workloads import Batch, llama, text

from lean_trainer import Trainer

VOCABULARY, LONG = 128256, 65536


class Job(NamedTuple):
    budget: str
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    loss: Callable[[nn.Module, Batch], Tensor]


def beside_a_frozen_one() -> nn.Module:
    return nn.ModuleDict({"trained": llama(), "frozen": llama().bfloat16().requires_grad_(False)})


def llama_8b_with_lora() -> nn.Module:
    import peft

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def bert() -> nn.Module:
    return transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)


def next_token(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def preference(models: nn.Module, batch: Batch) -> Tensor:
    def log_likelihood(model: nn.Module) -> Tensor:
        log_probs = model(input_ids=ids).logits[:, :-1].float().log_softmax(-1)
        return log_probs.gather(-1, ids[:, 1:, None]).sum((1, 2))

    ids = batch["input_ids"]
    with torch.no_grad():
        reference = log_likelihood(models.frozen)
    chosen, rejected = (log_likelihood(models.trained) - reference).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def distillation(models: nn.Module, batch: Batch) -> Tensor:
    with torch.no_grad():
        teacher = (models.frozen(input_ids=batch["input_ids"]).logits.float() / 2).softmax(-1)
    student = models.trained(input_ids=batch["input_ids"]).logits.float().log_softmax(-1)
    return F.kl_div(student.flatten(0, 1), teacher.flatten(0, 1), reduction="batchmean")


def in_batch_negatives(model: nn.Module, batch: Batch) -> Tensor:
    queries, documents = (F.normalize(model(input_ids=ids).last_hidden_state.mean(1)) for ids in batch.values())
    return F.cross_entropy(20 * queries @ documents.T, torch.arange(len(queries), device=queries.device))


def pairs() -> Batch:
    return {"queries": torch.randint(30522, (4096, 128)), "documents": torch.randint(30522, (4096, 128))}


JOBS = {
    "dpo": Job("8GB", beside_a_frozen_one, lambda: text(8, 1024, VOCABULARY), preference),
    "distil": Job("8GB", beside_a_frozen_one, lambda: text(2, 4096, VOCABULARY), distillation),
    "long": Job("6GB", llama, lambda: text(1, LONG, VOCABULARY), next_token),
    "lora8b-long": Job("12GB", llama_8b_with_lora, lambda: text(1, LONG, VOCABULARY), next_token),
    "embed": Job("6GB", bert, pairs, in_batch_negatives),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--budget", help="in place of the job's own")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="show lean_trainer's debug log")
    arguments = parser.parse_args()
    job, ends = JOBS[arguments.job], [0.0]
    if arguments.verbose:
        lean.log_everything()

    class Timed(Trainer):
        def compute_loss(self, batch: Batch) -> Tensor:
            return job.loss(self.model, batch)

        def on_step_end(self) -> None:
            ends.append(time.monotonic())

    trainer = Timed(build_quickly(job.model), arguments.budget or job.budget, lr=RATE, fidelity="standard")
    with watching(os.getpid()) as readings:
        ends[0] = time.monotonic()
        result = trainer.fit([job.batch()] * arguments.steps)
    print(f"{arguments.job}: the driver's peak is {gigabytes(max(readings))} of {gigabytes(trainer.budget)}.")
    print(f"The first update came after {ends[1] - ends[0]:.0f} s, and the last step took {ends[-1] - ends[-2]:.2f} s.")
    print("Losses:", *(f"{loss:.5g}" for loss in result.losses))
    return int(max(readings) > trainer.budget)


if __name__ == "__main__":
    sys.exit(main())
