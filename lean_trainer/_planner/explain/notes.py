"""The few lines in which a plan says why it is what it is."""

from torch import nn

from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._planner.candidates import Candidate
from lean_trainer._planner.search_space import SearchSpace
from lean_trainer._step.job import Job

_MOST_NAMED = 6


def notes_on(job: Job, space: SearchSpace, chosen: Candidate, room: int) -> list[str]:
    sizes = {}  # For each set of profiled strategies, the peak with no others.
    for entry in space.measured.values():
        if entry.profiled and all(s.profiled_as() is not None and s.fidelity != "compressed" for s in entry.strategies):
            size = Candidate.of(entry.profiled, entry.strategies, 0).bytes - entry.profiled.correction
            sizes[tuple(strategy.name for strategy in entry.strategies)] = size
    used, plainest = {strategy.name for strategy in chosen.strategies}, min(sizes, key=len)
    step = f"with only {' and '.join(plainest)} the step" if plainest else "the plain step"
    if chosen.cost.sharding:  # No profile is of the plain step then.
        return ["why: no plan with ddp fits, or none is as fast", *_in_eval_mode(job.model)]
    free = {s.name for s in chosen.strategies if space.is_required(s) or s.for_speed}
    free |= {s.name for s in chosen.strategies if s.is_distributed and not chosen.cost.placement.sharded}
    fits = sizes[plainest] <= room
    if fits and used <= {*plainest, *free}:
        return [f"why: {step} fits, in about {format_bytes(sizes[plainest])}", *_in_eval_mode(job.model)]
    reason = "this plan is faster" if fits else "this is the fastest plan that fits"
    lines = [f"why: {step} would take about {format_bytes(sizes[plainest])}; {reason}"]
    if chosen.bucketing and not used:
        lines.append("the update runs a part at a time, which keeps the optimizer's temporaries small")
    for names, size in sizes.items():
        if len(names) == 1 and names[0] not in used and () in sizes and size > 1.05 * sizes[()]:
            more = format_bytes(size - sizes[()])
            lines.append(f"passed over {names[0]}: it would take {more} more than the plain step")
    for name in sorted(space.wasteful.difference(*sizes)):
        copies = format_bytes(sum(2 * parameter.numel() for parameter in job.optim.trainable()))
        lines.append(f"passed over {name}: its copies of the weights would take up to {copies}")
    lines += [f"passed over {name}: {reason}" for name, reason in space.reasons.items() if name not in used]
    return lines + _in_eval_mode(job.model)


def _in_eval_mode(model: nn.Module) -> list[str]:
    outermost: list[str] = []
    for name, module in model.named_modules():
        if not module.training and not any(name.startswith(f"{outer}.") for outer in outermost):
            outermost.append(name)
    more = f" and {len(outermost) - _MOST_NAMED} more" * (len(outermost) > _MOST_NAMED)
    return [f"left in eval mode: {', '.join(outermost[:_MOST_NAMED])}{more}"] if outermost else []
