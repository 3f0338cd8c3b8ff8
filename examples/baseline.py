"""The plain PyTorch loop that the examples compare with. It measures its memory without lean_trainer."""

import argparse
import copy
import gc
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile, record_function

STAGES = FORWARD, BACKWARD, UPDATE = "the forward pass", "backward()", "optimizer.step()"
#: cuBLAS keeps its workspaces on the GPU, and nothing else may stay.
WORKSPACES = 200e6

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler reports each start and stop.


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    stage: str = FORWARD
    failure: str = ""


def start(description: str) -> tuple[bool, torch.device]:
    """Reads the command line. Returns whether the example runs at full size, and its device."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--full", action="store_true", help="run on a GPU, at full size")
    full = parser.parse_args().full
    if full and not torch.cuda.is_available():
        parser.error("--full needs a CUDA device. Leave it out to run small on the CPU.")
    if full:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        # Made later, cuBLAS's workspaces would be cut from large cached blocks, which could then never be freed.
        nn.Linear(64, 64, device="cuda")(torch.ones(64, 64, device="cuda")).sum().backward()
    torch.manual_seed(0)
    return full, torch.device("cuda" if full else "cpu")


def build(make: Callable[[], nn.Module], device: torch.device) -> nn.Module:
    """A model on the host. A GPU draws a billion initial weights much faster."""
    with device:
        model = make()
    return model.cpu()


def clean_slate() -> None:
    """Frees what an earlier run has left, so that it is not measured with the next one."""
    gc.collect()
    torch.manual_seed(1)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        if (left := torch.cuda.memory_reserved()) > WORKSPACES:
            warnings.warn(f"An earlier run has left {size(left)} on the GPU, which the next one counts.", stacklevel=2)


def plain_loop(
    model: nn.Module,
    batches: list[tuple[Tensor, ...]],
    loss: Callable[..., Tensor],
    optimizer: Callable[..., torch.optim.Optimizer],
    device: torch.device,
    *,
    autocast: torch.dtype | None = None,
    limit: int | None = None,
    wrap: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> Run:
    """Trains a copy of the model on `loss(model, *batch)`, and frees it again."""
    run = Run()

    def stage(name: str) -> record_function:
        run.stage = name
        return record_function(name)

    def train() -> None:
        own = wrap(copy.deepcopy(model).to(device))
        stepper = optimizer(own.parameters())
        scaler = torch.GradScaler(device.type, init_scale=1024.0, enabled=autocast is torch.float16)
        for batch in batches:
            with stage(FORWARD), torch.autocast(device.type, autocast, enabled=autocast is not None):
                value = loss(own, *(tensor.to(device) for tensor in batch))
            with stage(BACKWARD):
                scaler.scale(value).backward()
            with stage(UPDATE):
                scaler.step(stepper)
                scaler.update()
                stepper.zero_grad()
            run.losses.append(value.item())
            del value

    clean_slate()
    with (on_gpu if device.type == "cuda" else on_host)(run, limit):
        train()
    clean_slate()
    return run


@contextmanager
def on_gpu(run: Run, limit: int | None) -> Iterator[None]:
    """Counts the allocator and the context, as nvidia-smi does. A limit makes the GPU that small."""
    if limit:
        torch.cuda.set_per_process_memory_fraction((limit - context_bytes()) / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    try:
        yield
    except torch.OutOfMemoryError:
        run.failure = f"out of memory in {run.stage}"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    run.peak_bytes = torch.cuda.max_memory_reserved() + context_bytes()


@contextmanager
def on_host(run: Run, limit: int | None) -> Iterator[None]:
    """Counts live tensors from the allocator's record. Nothing enforces a limit here, so it is looked up after."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        yield
    live, stage = 0, FORWARD
    for event in sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        stage = event.name() if event.name() in STAGES else stage
        live += event.nbytes() if event.name() == "[memory]" else 0
        run.peak_bytes = max(run.peak_bytes, live)
        if limit and live > limit and not run.failure:
            run.failure = f"over the budget in {stage}"


def context_bytes() -> int:
    """What this process holds on its GPU beside the allocator."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    table = subprocess.run(query, capture_output=True, text=True).stdout if shutil.which(query[0]) else ""
    for line in table.splitlines():
        pid, _, mebibytes = line.partition(", ")
        if pid == str(os.getpid()) and mebibytes.isdigit():
            return int(mebibytes) * 2**20 - torch.cuda.memory_reserved()
    # In many containers the driver names no process. The trainer then allows at most 1 GB too.
    free, total = torch.cuda.mem_get_info()
    return min(total - free - torch.cuda.memory_reserved(), 10**9)


def size(amount: float) -> str:
    return f"{amount / 1e9:.2f} GB" if amount >= 1e9 else f"{amount / 1e6:.2f} MB"


def show(runs: dict[str, Any]) -> None:
    """A line for each `Run`, or result of `Trainer.fit`."""
    width = max(map(len, runs))
    print(f"\n{'':<{width}}  {'peak':>9}  losses")
    for name, run in runs.items():
        losses = "  ".join(f"{loss:.4f}" for loss in run.losses)
        print(f"{name:<{width}}  {size(run.peak_bytes):>9}  {getattr(run, 'failure', '') or losses}")
