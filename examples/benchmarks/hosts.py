"""The one line beneath transformers and TRL: its speed beside our own `Trainer`'s, and DPO and GRPO inside a budget.

python examples/benchmarks/hosts.py                  # all of them
python examples/benchmarks/hosts.py lean sft --row llama:24GB
"""

import argparse
import copy
import functools
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from processes import Child, Report, find_machine, stay_forkable

stay_forkable()

import datasets
import lean
import torch
import transformers
import trl
from clock import Clock
from jobs import WithLoss
from loop import RATE
from measure import ALL, built, long_loader
from rows import Row
from table import gigabytes, markdown
from trl.trainer.utils import add_fused_lm_head
from workloads import Batch, numbers_tokenizer

from lean_trainer.integrations.transformers import budgeted

HOSTS = ("lean", "lean-sft", "transformers", "sft", "dpo", "grpo")


def texts(count: int, length: int, size: int) -> list[str]:
    return [" " + " ".join(map(str, ids)) for ids in torch.randint(3, size, (count, length)).tolist()]


def with_trls_loss(model: Any) -> WithLoss:
    """SFT's head also gives each token's entropy and accuracy, and computes its logits again in the backward pass."""
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    return WithLoss(model, lambda inner, batch: inner(**batch, fused_lm_head=True).loss)


def measure(host: str, row: Row, *, verbose: bool) -> Report:
    (model, cycle), workload = built(row.workload), ALL[row.workload]
    clock = Clock(3, 1) if host in ("dpo", "grpo") else Clock()
    loader, rows, size = long_loader(cycle), len(cycle[0]["input_ids"]), model.config.vocab_size
    if verbose:
        lean.log_everything()
    if host == "lean-sft":
        model = with_trls_loss(model)
    if host.startswith("lean"):
        return lean.train(model, loader, workload.accumulate, clock, row, workload.clip_norm) | clock.report()

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            control.should_training_stop = clock.tick()

    def collate(samples: list[Any]) -> Batch:
        return {**loader[0], "attention_mask": torch.ones_like(loader[0]["input_ids"])}

    settings = {
        "output_dir": tempfile.mkdtemp(), "learning_rate": RATE, "lr_scheduler_type": "constant", "bf16": True,
        "per_device_train_batch_size": rows, "gradient_accumulation_steps": workload.accumulate,
        "max_grad_norm": workload.clip_norm or 0, "max_steps": clock.steps if host in ("dpo", "grpo") else 10_000,
        "save_strategy": "no", "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    given: dict[str, Any] = {"model": model, "callbacks": [Timed()], "processing_class": numbers_tokenizer(size)}
    if host == "dpo":
        kind, given["args"], given["ref_model"] = trl.DPOTrainer, trl.DPOConfig(**settings), copy.deepcopy(model)
        data = {name: texts(64, 500, size) for name in ("prompt", "chosen", "rejected")}
    elif host == "grpo":
        kind, given["args"] = trl.GRPOTrainer, trl.GRPOConfig(**settings, max_completion_length=64)
        given["reward_funcs"] = lambda completions, **_: [float(text.count("7")) for text in completions]
        data = {"prompt": texts(64, 500, size)}
    else:
        kind, given["args"] = transformers.Trainer, transformers.TrainingArguments(**settings)
        if host == "sft":
            kind, given["args"] = (
                trl.SFTTrainer,
                trl.SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True}),
            )
        given["data_collator"], data = collate, {name: [[3]] * 10_000 for name in cycle[0]}
    trainer = budgeted(kind, row.bytes, fidelity=row.fidelity)(**given, train_dataset=datasets.Dataset.from_dict(data))
    trainer.train()
    return clock.report() | {"strategies": [strategy.name for strategy in trainer.plan.strategies]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hosts", nargs="*", default=HOSTS, metavar="HOST", help=", ".join(HOSTS))
    parser.add_argument("--row", type=Row.parse, default="llama:12GB", help="llama or clipped, and a budget")
    parser.add_argument("--timeout", type=float, default=240, help="seconds for each host")
    parser.add_argument("--verbose", action="store_true", help="show lean_trainer's debug log")
    arguments = parser.parse_args()
    built(arguments.row.workload)
    print(find_machine())
    lines, failed = [], False
    for host in arguments.hosts:
        work = functools.partial(measure, host, arguments.row, verbose=arguments.verbose)
        found = Child(work, arguments.timeout).finish()
        failed |= "error" in found or found.get("peak_bytes", 0) > arguments.row.bytes
        step = found.get("error") or f"{found['seconds'] * 1e3:.0f} ms"
        lines.append([host, step, gigabytes(found.get("peak_bytes")), ", ".join(found.get("strategies", ()))])
        print(*lines[-1])
    print(markdown(["Trainer", "Step", "Driver's peak", "Plan"], lines))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
