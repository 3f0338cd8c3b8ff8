"""A memory report's numbers as plain data, by the words that it prints."""

from dataclasses import asdict


def as_data(report):
    return {
        "peak_bytes": report._peak,
        "ranks": [_rank(rank) for rank in report._ranks],
        "plans": [_plan(section) for section in report._sections],
    }


def _usage(usage):
    return {"tensors": usage.tensors, "cache": usage.cache, "context": usage.context, "total": usage.peak}


def _rank(rank):
    place = {"rank": rank.rank, "device": rank.device, "budget": rank.budget}
    return place | _usage(rank.usage) | {"context_assumed": rank.usage.assumed, "strays": list(rank.strays)}


def _plan(section):
    known = {"phase": section.phase, "fidelity": section.fidelity}
    known["strategies"] = [asdict(note) for note in section.strategies]
    if (account := section.account) is None:
        return known | {"trial": None, "predicted": None, "notes": []}
    breakdown = account.breakdown
    predicted = {
        "moment": breakdown.moment,
        "parts": {part.value: size for part, size in breakdown.parts.items()},
        "unexplained": account.unexplained,
        "blocks": [asdict(block) for block in breakdown.blocks],
        "copies": [asdict(copies) for copies in breakdown.copies],
        "on_host": {part.value: size for part, size in breakdown.on_host.items()},
        "timeline": {part.value: list(sizes) for part, sizes in breakdown.timeline.series.items()},
        "curve": [asdict(point) for point in account.curve],
    }
    return known | {"trial": _usage(account.trial.usage), "predicted": predicted, "notes": list(account.notes)}
