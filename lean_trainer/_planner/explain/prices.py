"""What other budgets and fidelities would buy."""

from collections.abc import Sequence

from lean_trainer._core.errors import StartOver
from lean_trainer._planner.candidates import Candidate
from lean_trainer._planner.constraints import is_within
from lean_trainer._planner.plan import Price, fidelity_of
from lean_trainer._planner.plan_search import PlanSearch, Tried
from lean_trainer._planner.sandbox import released
from lean_trainer._planner.strategy import FIDELITIES


def usual_budgets(budget: int) -> list[int]:
    return [int(multiple * budget) for multiple in (0.5, 0.75, 1, 1.5, 2, 4)]


def price_list(search: PlanSearch, chosen: Tried, level: str, budgets: Sequence[int]) -> tuple[Price, ...]:
    """Each is a search on the profiles, scaled so that the chosen plan has its timed speed. None is tried."""
    meter, now, prices = search.job.meter, chosen.candidate.again(), []
    own, level = chosen.seconds or now.seconds, max(level, fidelity_of(now.strategies), key=FIDELITIES.index)
    for budget in sorted({*budgets, meter.budget}):
        for fidelity in dict.fromkeys(["exact", "standard", "compressed", level]):
            is_own = (budget, fidelity) == (meter.budget, level)
            found = now if is_own else _fastest(search, fidelity, meter.room_in(budget))
            if found and is_within(fidelity_of(found.strategies), fidelity):  # A required strategy may go lower.
                seconds, used = own * (found.seconds / now.seconds), sorted(found.strategies, key=lambda s: s.order)
                prices.append(Price(budget, fidelity, seconds, seconds and own / seconds, tuple(s.name for s in used)))
            else:
                prices.append(Price(budget, fidelity, None, None, ()))
    return tuple(prices)


def _fastest(search: PlanSearch, level: str, room: int) -> Candidate | None:
    space = search.search_space
    added, offers_last_resorts = space.added, space.offers_last_resorts
    try:
        space.added = [strategy.name for strategy in space.speed_strategies(level) if strategy.name in added]
        if found := _fastest_sound(search, level, room):
            return found
        space.added = []
        space.offer_last_resorts()
        return _fastest_sound(search, level, room)
    except (ValueError, StartOver):  # A required strategy is not allowed at this level.
        return None
    finally:
        space.added, space.offers_last_resorts = added, offers_last_resorts


def _fastest_sound(search: PlanSearch, level: str, room: int) -> Candidate | None:
    """A list must not promise microbatches that the loss does not allow."""
    while found := search.search(level, room):
        try:
            if search.checks.learn_how_losses_add(found):
                break
        except Exception as error:
            search.search_space.reject(found.strategies, released(error))
    return found
