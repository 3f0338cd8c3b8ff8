"""The few lines in which a plan says why it is what it is."""

from lean_trainer._job import Job
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._planning.catalogue import Catalogue
from lean_trainer._planning.search import Candidate


def notes(job: Job, catalogue: Catalogue, chosen: Candidate, room: int) -> list[str]:
    alone = {
        tuple(strategy.name for strategy in entry.strategies): Candidate.of(entry.basis, entry.strategies, 0)
        for entry in catalogue.measured.values()
        if entry.basis is not None
        and all(s._traced() is not None and s.fidelity != "compressed" for s in entry.strategies)
    }
    sizes = {names: candidate.bytes - candidate.basis.correction for names, candidate in alone.items()}
    used = {strategy.name for strategy in chosen.strategies}
    plainest = min(sizes, key=len)
    step = f"with only {' and '.join(plainest)} the step" if plainest else "the plain step"
    shards = chosen.cost._keeping.sharded
    free = (s for s in chosen.strategies if catalogue.is_required(s) or s._accelerates or (s._spreads and not shards))
    if sizes[plainest] <= room and used <= {*plainest, *(strategy.name for strategy in free)}:
        return [f"why: {step} fits, in about {format_bytes(sizes[plainest])}", *_modes(job)]
    reason = "this is the fastest plan that fits" if sizes[plainest] > room else "this plan is faster"
    lines = [f"why: {step} would take about {format_bytes(sizes[plainest])}; {reason}"]
    if chosen.grain and not used:
        lines.append("the update runs a part at a time, which keeps the optimizer's temporaries small")
    for names, size in sizes.items():
        if len(names) == 1 and names[0] not in used and () in sizes and size > 1.05 * sizes[()]:
            lines.append(
                f"passed over {names[0]}: it would take {format_bytes(size - sizes[()])} more than the plain step"
            )
    for name in sorted(catalogue.wasteful.difference(*sizes)):
        copies = format_bytes(sum(2 * parameter.numel() for parameter in job.trainable()))
        lines.append(f"passed over {name}: its copies of the weights would take up to {copies}")
    lines += [f"passed over {name}: {reason}" for name, reason in catalogue.reasons.items() if name not in used]
    return lines + _modes(job)


def _modes(job: Job) -> list[str]:
    frozen: list[str] = []
    for name, module in job.model.named_modules():
        if not module.training and not any(name.startswith(f"{outer}.") for outer in frozen):
            frozen.append(name)
    more = f" and {len(frozen) - 6} more" if len(frozen) > 6 else ""
    return [f"left in eval mode: {', '.join(frozen[:6])}{more}"] if frozen else []
