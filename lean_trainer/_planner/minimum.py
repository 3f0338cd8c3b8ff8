"""The smallest budget that works: tried on the CPU, and estimated on a GPU."""

import math
from collections.abc import Callable, Iterator

import torch

from lean_trainer._core.errors import Unsuitable
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._planner.candidates import Candidate
from lean_trainer._planner.plan_search import PlanSearch, Tried
from lean_trainer._planner.proof_room import bytes_for_proof
from lean_trainer._planner.sandbox import released

#: Added to an estimate that is named as a budget without having been tried.
_UNTRIED_MARGIN = 1.06
#: An estimate this far above a budget is not mistaken enough for the plan to fit.
_FAR_ABOVE = 1.25
#: A measured minimum has been tried, and a budget of at least this share of it has failed.
_LOWER = 0.95


def measured_minimum(search_under: Callable[[int | None], PlanSearch], level: str) -> tuple[int, Candidate | None]:
    """With its plan. On the CPU the budget is no physical limit, so the answer is tried before it is given."""
    unlimited = search_under(None)
    job = unlimited.job
    if (peak := unlimited.least_peak(level)) is None:
        raise_users_error(unlimited)
        raise torch.OutOfMemoryError("The step runs out of memory even without a limit.")
    split, whole = _leanest(unlimited, level, split=True), _leanest(unlimited, level, split=False)

    def plan_in(budget: int, *, doubted: bool) -> Tried | None:
        room = job.meter.room_in(budget)
        if not job.optim.updates:  # A new run must also pay for converting the weights.
            job.weights.hand_back(None)
        # The proof of a split can take more than the step, and a search would try it again for each variant.
        must_split = whole is None or whole.bytes > _FAR_ABOVE * room
        if doubted and split and must_split and _lacks_room_for_proof(search_under(room), split):
            return None
        return search_under(room).fastest(level, room)

    failed, budget = job.meter.budget, max(math.ceil(peak * 1.006), math.ceil(job.meter.budget * 1.01), 1024)
    for misses in range(20):
        if found := plan_in(budget, doubted=misses > 0):
            break
        failed, budget = budget, math.ceil(budget * (1.02 + 0.02 * misses))
    else:
        return budget, unlimited.leanest(level, untried=False)
    if not misses and not found.candidate.profiled.profile.trace.tiled:  # The leanest plan has run in its own peak.
        return budget, found.candidate
    # A search under a limit may find a leaner plan than the one without, such as one with other tiles.
    step = _LOWER
    while failed < (most := int(_LOWER * budget)) and found.candidate.cost.floor_bytes() < most:
        lower = max(int(step * budget), min(most, math.isqrt(max(failed, found.candidate.cost.floor_bytes()) * budget)))
        if leaner := plan_in(lower, doubted=misses > 0):
            budget, found, step = lower, leaner, step**3
        else:
            failed, step = lower, _LOWER
    return budget, found.candidate


def raise_users_error(search: PlanSearch) -> None:
    """If nothing ran, and not for lack of memory, the fault is in the user's model, loss or batch."""
    entries = search.search_space.measured.values()
    if not any(entry.profiled for entry in entries):
        for entry in sorted(entries, key=lambda entry: len(entry.strategies)):
            if entry.error and not isinstance(entry.error, torch.OutOfMemoryError | Unsuitable):
                raise entry.error


def estimated_minimum(search: PlanSearch, level: str) -> int | None:
    meter, leanest = search.job.meter, search.leanest(level, untried=False)
    if leanest is None:
        return None
    needed = max(leanest.bytes - min(0, leanest.profiled.correction), bytes_for_proof(leanest), meter.room)
    needed += leanest.cost.update().window  # How many fetched weights live at once is known only from a trial.
    return math.ceil(needed * _UNTRIED_MARGIN) + meter.budget - meter.room


def _leanest(search: PlanSearch, level: str, *, split: bool) -> Candidate | None:
    spaces = search.search_space.spaces(level)
    found = (space.leanest(lambda candidate: bool(candidate.cost.microbatch_rows) == split) for space in spaces)
    return min(filter(None, found), key=lambda candidate: candidate.bytes, default=None)


def _lacks_room_for_proof(search: PlanSearch, candidate: Candidate) -> bool:
    try:
        search.checks.prove(candidate)
    except Exception as error:  # Any other failure is for the search to deal with.
        return isinstance(released(error), torch.OutOfMemoryError)
    return False


def lack_of_host_memory(search: PlanSearch, level: str) -> Iterator[str]:
    bounded, free = search.leanest(level, untried=False), search.leanest(level, untried=False, any_host=True)
    if free and not free.fits_host and (bounded is None or bounded.bytes > free.bytes):
        needed, room = format_bytes(free.cost.host_bytes(), round_up=True), format_bytes(free.profiled.host_room)
        lack = f"the leanest plan needs {needed} there, and {room} is available"
        yield f"Offloading lacks host memory: {lack}. Free some."
