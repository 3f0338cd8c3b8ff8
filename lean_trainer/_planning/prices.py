"""What other budgets and fidelities would buy."""

from collections.abc import Sequence

from lean_trainer._errors import StartOver
from lean_trainer._planning.attempt import Attempt, Tried
from lean_trainer._planning.plan import Price, fidelity_of
from lean_trainer._planning.rules import is_within
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.search import Candidate
from lean_trainer.strategies.base import FIDELITIES

#: The usual list has these multiples of the budget.
_MULTIPLES = (0.5, 0.75, 1, 1.5, 2, 4)
_LEVELS = ("exact", "standard", "compressed")


def usual_budgets(budget: int) -> list[int]:
    return [int(multiple * budget) for multiple in _MULTIPLES]


def price_list(attempt: Attempt, chosen: Tried, level: str, budgets: Sequence[int]) -> tuple[Price, ...]:
    """Each is a search on the profiles, scaled so that the chosen plan has its timed speed. None is tried."""
    meter, now = attempt.job.meter, chosen.candidate.again()
    own, level = chosen.seconds or now.seconds, max(level, fidelity_of(now.strategies), key=FIDELITIES.index)
    prices = []
    for budget in sorted({*budgets, meter.budget}):
        for fidelity in dict.fromkeys([*_LEVELS, level]):
            is_own = (budget, fidelity) == (meter.budget, level)
            found = now if is_own else _estimate(attempt, fidelity, meter.room_in(budget))
            if found and not is_within(fidelity_of(found.strategies), fidelity):  # A required strategy goes lower.
                found = None
            seconds = own * (found.seconds / now.seconds) if found else None
            names = tuple(s.name for s in sorted(found.strategies, key=lambda s: s.order)) if found else ()
            prices.append(Price(budget, fidelity, seconds, seconds and own / seconds, names))
    return tuple(prices)


def _estimate(attempt: Attempt, level: str, room: int) -> Candidate | None:
    catalogue = attempt.catalogue
    added, desperate = catalogue.added, catalogue.desperate
    try:
        catalogue.added = [s.name for s in catalogue.accelerators(level) if s.name in added]
        found = _sound(attempt, level, room)
        if found is None:
            catalogue.added = []
            catalogue.call_up_last_resorts()
            found = _sound(attempt, level, room)
    except (ValueError, StartOver):  # A required strategy is not allowed at this level.
        found = None
    finally:
        catalogue.added, catalogue.desperate = added, desperate
    return found


def _sound(attempt: Attempt, level: str, room: int) -> Candidate | None:
    """A list must not promise pieces that the loss does not allow."""
    while found := attempt.search(level, room):
        try:
            if attempt.learn_how_losses_add(found):
                break
        except Exception as error:
            attempt.catalogue.reject(found.strategies, released(error))
    return found
