"""One configuration, in a process that it has to itself."""

import functools
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lean
import loop
import peers
import psutil
import torch
import transformers_trainer
import unsloth_lora
from clock import Clock
from hand import RECIPES, liger_and_recompute
from jobs import JOBS
from processes import Child, Report
from rows import SPECIALISED, Row
from torch import nn
from weights import build_quickly
from workloads import WORKLOADS, Batch

#: The context grows as kernels load, which no cap on the allocator covers.
_CONTEXT_GROWTH = 300 * 10**6
#: The process needs the rest of the host's memory beside the state, and is killed without it.
_HOST_SHARE = 0.8
_PEERS = {"dpo": peers.liger_preference, "distil": peers.liger_distillation, "embed": peers.cached_negatives}

ALL = WORKLOADS | JOBS


@functools.lru_cache(maxsize=1)
def built(name: str) -> tuple[nn.Module, list[Batch]]:
    """Cached, so that a forked child finds what its parent has built."""
    return build_quickly(ALL[name].model), ALL[name].cycle()


def measure_in_child(runner: str, row: Row, timeout: float, **options: Any) -> Report:
    def attempt(**settings: Any) -> Report:
        return Child(functools.partial(measure, runner, row, **options, **settings), timeout).finish()

    workload = ALL[row.workload]
    if (runner == "hand" and row not in RECIPES) or (runner == "plain" and not workload.baseline):
        return {"outcome": "none"}
    if workload.fills_the_host:  # Pages that a child shares with its parent cannot be given back.
        built.cache_clear()
    else:
        built(row.workload)
    if runner == "peer" and row.workload.startswith("lora"):
        return _with_unsloth(row.workload, timeout)
    if runner == "peer" and row.workload not in _PEERS:
        return _best_of_transformers(row, attempt)
    report = attempt(capped=row.workload not in SPECIALISED)
    if runner == "hand" and "out of memory" in report.get("error", ""):
        print("Once more without the cap, to show by how much it misses the budget.")
        return attempt(capped=False)
    return report


def _with_unsloth(name: str, timeout: float) -> Report:
    model, (batch,) = built(name)
    with tempfile.TemporaryDirectory() as folder:
        saved = Child(functools.partial(unsloth_lora.save_base, model, Path(folder)), timeout).finish(watch=False)
        lists = {key: tensor.tolist() for key, tensor in batch.items()}
        work = functools.partial(unsloth_lora.train, Path(folder), lists, ALL[name].steps)
        return saved if "error" in saved else Child(work, timeout, fresh=True).finish()


def _best_of_transformers(row: Row, attempt: Callable[..., Report]) -> Report:
    with torch.device("meta"):
        model = ALL[row.workload].model()
    state = transformers_trainer.BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
    if state > _HOST_SHARE * psutil.virtual_memory().available:
        return {"outcome": "its state does not fit the host"}
    reports = [attempt(checkpointing=each) for each in (False, True) if state < (row.bytes or float("inf"))]
    for row_by_row in (False, True):
        if not any("seconds" in report for report in reports):
            reports.append(attempt(checkpointing=True, offloading=True, row_by_row=row_by_row))
    best = min(reversed(reports), key=lambda report: report.get("seconds", float("inf")))
    return {"outcome": "transformers.Trainer does not fit"} if "out of memory" in best.get("error", "") else best


def measure(
    runner: str, row: Row, *, verbose: bool, profile_to: Path | None, capped: bool = True, **settings: bool
) -> Report:
    model, cycle = built(row.workload)
    workload, loader = ALL[row.workload], long_loader(cycle)
    accumulate, clip_norm = workload.accumulate, workload.clip_norm
    if verbose:
        lean.log_everything()
    if capped and row.bytes and runner in ("hand", "peer"):
        _cap_allocator(row.bytes)
    torch.manual_seed(0)
    steps = (3, 2) if settings.get("offloading") else workload.steps
    clock = Clock(*steps, profile_to=profile_to, title=f"{runner} {row}")
    if runner == "plain":
        model = liger_and_recompute(model) if workload.baseline == "recompute" else model
        batches = (_joined(cycle[0], accumulate), 1) if len(cycle) == 1 else (loader, accumulate)
        report = {"loss": loop.run(loop.plain(model, clip_norm), *batches, clock)}
    elif runner == "hand":
        recipe = RECIPES[row]
        report = {"loss": loop.run(recipe.build(model), loader, accumulate, clock), "recipe": recipe.description}
    elif runner == "lean":
        parameters = sum(parameter.numel() for parameter in model.parameters())
        report = lean.train(model, loader, accumulate, clock, row, clip_norm)
        if workload.fills_the_host:
            report["host_bytes_per_parameter"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / parameters
    elif row.workload in _PEERS:
        report = _PEERS[row.workload](model, loader, clock)
    else:
        report = transformers_trainer.train(model, loader, accumulate, clip_norm, clock, **settings)
    if "outcome" in report:
        return report
    report |= clock.report(uneven=len(cycle) > 1)
    return report | {"samples_per_second": len(next(iter(cycle[0].values()))) * accumulate / report["seconds"]}


def long_loader(cycle: list[Batch]) -> list[Batch]:
    """A run long enough that planning and compiling pay off, as they would in real training."""
    pinned = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in cycle]
    return pinned * (10_000 // len(pinned))


def _joined(batch: Batch, count: int) -> list[Batch]:
    """With no limit on memory, batches of one shape need not be accumulated."""
    return long_loader([{name: torch.cat([tensor] * count) for name, tensor in batch.items()}])


def _cap_allocator(budget: int) -> None:
    # Holes between the allocator's blocks would break a tight budget.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved() + _CONTEXT_GROWTH
    torch.cuda.set_per_process_memory_fraction(min(max((budget - context) / total, 0.0), 1.0))
