"""The smallest budget that works, and the error that names it."""

import math
from collections.abc import Callable

import torch

from lean_trainer._errors import BudgetError, Unsuitable
from lean_trainer._memory import link
from lean_trainer._memory.sizes import format_bytes
from lean_trainer._planning.attempt import Attempt
from lean_trainer._planning.catalogue import Catalogue
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.search import Candidate
from lean_trainer.strategies._registry import named, registered

#: Added to an estimate that is named as a budget without having been tried.
_UNTRIED_MARGIN = 1.06
_HOST_PROFILES = 3
#: An estimate this far above a budget is not mistaken enough for the plan to fit.
_FAR_ABOVE = 1.25
#: Makes an attempt on the same batches under another limit.
Another = Callable[[int | None], Attempt]


def raise_own_error(attempt: Attempt) -> None:
    """If nothing ran, and not for lack of memory, the fault is in the user's model, loss or batch."""
    entries = list(attempt.catalogue.measured.values())
    errors = [e for e in entries if e.error and not isinstance(e.error, torch.OutOfMemoryError | Unsuitable)]
    if errors and not any(entry.basis for entry in entries):
        error = min(errors, key=lambda entry: len(entry.strategies)).error
        assert error is not None
        raise error


def estimated_minimum(attempt: Attempt, level: str) -> int | None:
    meter = attempt.job.meter
    leanest = attempt.leanest(level, untried=False)
    if leanest is None:
        return None
    needed = max(leanest.bytes - min(0, leanest.basis.correction), meter.room)
    needed += leanest.cost._update().window  # How many fetched weights live at once is known only from a trial.
    return math.ceil(needed * _UNTRIED_MARGIN) + meter.budget - meter.room


def _measured_minimum(another: Another, level: str) -> int:
    """On the CPU the budget is no physical limit, so the answer is tried before it is given."""
    attempt = another(None)
    job, peak = attempt.job, attempt.least_peak(level)
    if peak is None:
        raise_own_error(attempt)
        raise torch.OutOfMemoryError("The step runs out of memory even without a limit.")
    budget = max(math.ceil(peak * 1.006), math.ceil(job.meter.budget * 1.01), 1024)
    split, whole = _leanest(attempt, level, split=True), _leanest(attempt, level, split=False)
    for misses in range(20):
        room = job.meter.room_in(budget)
        if not job.updates:  # A new run must also pay for converting the weights.
            job.weights.hand_back(None)
        # The proof of a split can take more than the step, and a search would try it again for each plan.
        must_split = whole is None or whole.bytes > _FAR_ABOVE * room
        unprovable = split is not None and must_split and _lacks_room_for_proof(another(room), split)
        if not unprovable and another(room).fastest(level, room):
            break
        budget = math.ceil(budget * (1.02 + 0.02 * misses))
    return budget


def _leanest(attempt: Attempt, level: str, *, split: bool) -> Candidate | None:
    found = (space.leanest(lambda c: bool(c.cost._piece_rows) == split) for space in attempt.catalogue.spaces(level))
    return min(filter(None, found), key=lambda candidate: candidate.bytes, default=None)


def _lacks_room_for_proof(attempt: Attempt, candidate: Candidate) -> bool:
    try:
        attempt.learn_how_losses_add(candidate)
    except Exception as error:  # Any other failure is for the search to deal with.
        return isinstance(released(error), torch.OutOfMemoryError)
    return False


def _lack_of_host_memory(attempt: Attempt, level: str) -> list[str]:
    bounded, free = attempt.leanest(level, untried=False), attempt.leanest(level, untried=False, any_host=True)
    if free is None or free.fits_host or (bounded is not None and bounded.bytes <= free.bytes):
        return []
    needed, room = format_bytes(free.cost._host_bytes(), round_up=True), format_bytes(free.basis.host_room)
    return [
        f"  Offloading lacks host memory: the leanest plan needs {needed} there, and {room} is available. Free some."
    ]


def _other_optimizer(attempt: Attempt) -> list[str]:
    job = attempt.job
    passed_over = any(name in registered and named(name)._permanent for name in attempt.catalogue.reasons)
    if not (passed_over and (job.own_optimizer or job.own_rate)) or job.state.phase:
        return []
    return ['  Since you chose the optimizer or its rate, it is kept. fidelity="any" allows one with less state.']


def _profile_on_host(catalogue: Catalogue, level: str) -> None:
    """A few of the leanest variants. One that turns out not to suit the model does not count."""
    revision = None
    while revision != catalogue.revision:
        revision = catalogue.revision
        for variant in sorted(catalogue.variants(level), key=len, reverse=True)[:_HOST_PROFILES]:
            if revision == catalogue.revision and catalogue.measure(variant).basis is None:
                catalogue.measure(variant, on_host=True)


def refusal(attempt: Attempt, another: Another, level: str, fidelity: str) -> BudgetError:
    job, catalogue = attempt.job, attempt.catalogue
    if not link.is_remote(job.device):
        minimum = _measured_minimum(another, level)
    else:
        if attempt.leanest(level, untried=False, any_host=True) is None:  # Not even a profile fits the card's budget.
            _profile_on_host(catalogue, level)
        estimate = estimated_minimum(attempt, level)
        if estimate is None and (lack := _lack_of_host_memory(attempt, level)):
            return BudgetError(f"No plan fits, whatever the budget.\n{lack[0]}", job.meter.budget)
        minimum = estimate or 2 * job.weights.bytes_as_arrived() + job.meter.budget
    lines = [
        f"No plan fits the budget of {format_bytes(job.meter.budget)} at fidelity={fidelity!r}. "
        f"The smallest budget that works is {format_bytes(minimum, round_up=True)} ({minimum} bytes). "
        "Raise the budget, use smaller batches, or allow more through fidelity= and exclude=.",
        *(_other_optimizer(attempt) if fidelity == "auto" else ()),
        *(_lack_of_host_memory(attempt, level) if link.is_remote(job.device) else ()),
        *(f"  {name} cannot help: {reason}" for name, reason in catalogue.reasons.items()),
    ]
    return BudgetError("\n".join(lines), minimum)
