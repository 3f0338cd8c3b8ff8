"""Which variants are worth the time of a profile, and which of them comes first."""

import math
from collections.abc import Sequence

from lean_trainer._planner.candidates import Candidate, Choice
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.costs.time_model import DeviceRates, rates_of
from lean_trainer._planner.search_space import SearchSpace, compute_dtype_of
from lean_trainer._step.job import Job

#: With so many operators or bytes of weights, a profile takes seconds, and the leaner variants spare the others theirs.
_SLOW_TO_PROFILE, _SLOW_TO_CONVERT = 15_000, 2 << 30


def in_order(job: Job, space: SearchSpace, variants: list[Choice], room: int) -> list[Choice]:
    """A large model's leanest variant is profiled first. It stays first if even that needs other strategies to fit."""
    if space.added or space.tiled_on is not None or not rates_of(job.device).asynchronous:
        return variants
    if job.weights.bytes_as_arrived() <= _SLOW_TO_CONVERT:
        return variants
    halved = (variant for variant in variants if any(strategy.downcasts_weights for strategy in variant))
    leanest = next((variant for variant in halved if not space.has_leaner(variant, variants)), None)
    profiled = space.measure(leanest).profiled if leanest else None
    if leanest and profiled and Candidate.of(profiled, leanest, 1).bytes > room:
        return sorted(variants, key=lambda variant: variant is not leanest)
    return variants


def is_needless(
    space: SearchSpace,
    rates: DeviceRates,
    variant: Choice,
    variants: Sequence[Choice],
    best: Candidate | None,
    ceiling: float,
) -> bool:
    """Whether a variant can be passed over without a profile."""
    bare, dtype = tuple(strategy for strategy in variant if strategy.name not in space.added), compute_dtype_of(variant)
    if (space.added or ceiling < math.inf) and not space.is_measured(bare):
        return True  # The search that found the plan to beat has passed it over.
    if best is None:
        return False
    if any(s.splits_modules and s.is_side_option for s in variant):
        return True  # Smaller tiles are only slower.
    if space.offers_last_resorts and best.cost.placement.offloaded_weights:
        return True  # The leanest come first, and each profile would stream the whole model.
    if space.is_wasteful(variant) and any(strategy.downcasts_weights for strategy in best.strategies):
        space.wasteful.update(strategy.name for strategy in variant if strategy.compute_dtype())
        return True
    if _is_slow_to_profile(best.profiled) and space.has_leaner(variant, variants):
        return True
    matmul_seconds = best.profiled.profile.flops / rates.rate(dtype) * rates.slowdown(dtype)
    return matmul_seconds >= best.seconds * best.cost.aversion


def _is_slow_to_profile(profiled: ProfiledStep) -> bool:
    is_large = len(profiled.profile.trace.ops) > _SLOW_TO_PROFILE or profiled.arrived_bytes > _SLOW_TO_CONVERT
    return is_large and profiled.rates.asynchronous
