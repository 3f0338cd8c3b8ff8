"""`transformers.Trainer`, which meets a memory limit by cutting the batch size."""

import gc
import tempfile
from typing import Any

import torch
from clock import Clock
from loop import RATE
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from workloads import Batch


def train(model: nn.Module, loader: list[Batch], accumulate: int, clock: Clock) -> dict[str, Any]:
    class Timed(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            clock.restart()  # Each batch size starts the run anew.

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick()

    def collate(indices: list[int]) -> Batch:
        """Views of the page-locked batches, so that this runner pays no more for its data than the others."""
        return {name: tensor[: len(indices)] for name, tensor in loader[indices[0] // len(indices)].items()}

    core = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if core is not None and core.supports_gradient_checkpointing:
        core.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    gc.freeze()  # The finder collects garbage three times for each size that it tries, and may try dozens.
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=len(next(iter(loader[0].values()))),
            auto_find_batch_size=True,
            gradient_accumulation_steps=accumulate,
            max_steps=clock.steps,
            bf16=True,
            optim="adamw_torch_fused",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            accelerator_config={"non_blocking": True},
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        samples = range(len(loader) * arguments.per_device_train_batch_size)
        try:
            trainer = Trainer(model, arguments, data_collator=collate, train_dataset=samples, callbacks=[Timed()])
            trainer.train()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "No executable batch size" in str(error):
                return {"outcome": "finds no batch size"}
            raise
    return {"batch_size": trainer.state.train_batch_size}
