"""`transformers.Trainer`, with its own ways to save memory. It accumulates the largest pieces of a batch that fit."""

import gc
import os
import socket
import tempfile
from typing import Any

from clock import Clock
from loop import RATE, with_largest_that_fits
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from workloads import Batch

#: Weights, gradients and AdamW's state, in fp32.
BYTES_PER_PARAMETER = 16


def core_of(model: nn.Module) -> PreTrainedModel | None:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def train(
    model: nn.Module,
    loader: list[Batch],
    accumulate: int,
    clip_norm: float | None,
    clock: Clock,
    *,
    checkpointing: bool = False,
    offloading: bool = False,
    row_by_row: bool = False,
) -> dict[str, Any]:
    """`offloading` keeps the blocks' inputs on the host, and through FSDP the weights and the update too."""

    class Timed(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick()

    def collate(indices: list[int]) -> Batch:
        """Views of the page-locked batches, so that this runner pays no more for its data than the others."""
        batch, start = divmod(indices[0], rows)
        return {name: tensor[start : start + len(indices)] for name, tensor in loader[batch].items()}

    def train_on(size: int) -> None:
        model.zero_grad()
        clock.restart()
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=accumulate * rows // size,
            max_steps=clock.steps,
            bf16=True,
            use_liger_kernel=isinstance(model, PreTrainedModel),
            optim="adamw_torch_fused",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=clip_norm or 0,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            accelerator_config={"non_blocking": True},
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **(_fsdp_on_one_rank() if offloading else {}),
        )
        samples = range(len(loader) * rows)
        Trainer(model, arguments, data_collator=collate, train_dataset=samples, callbacks=[Timed()]).train()

    rows, core = len(next(iter(loader[0].values()))), core_of(model)
    if checkpointing and core is not None and core.supports_gradient_checkpointing:
        core.gradient_checkpointing_enable({"use_reentrant": False}, offload=offloading)
    gc.freeze()
    sizes = [size for size in range(rows, 0, -1) if rows % size == 0]
    if offloading:  # FSDP wraps a model only once.
        sizes = [1 if row_by_row else rows]
    with tempfile.TemporaryDirectory() as folder:
        size = with_largest_that_fits(sizes, train_on)
    options = ["checkpointing"] * checkpointing + ["offloading"] * offloading
    options += [f"{size} of {rows} rows at a time"] * (size < rows)
    return {"recipe": ", ".join(["transformers.Trainer", *options])}


def _fsdp_on_one_rank() -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, port = probe.getsockname()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR=address, MASTER_PORT=str(port))
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_offload": True}}
