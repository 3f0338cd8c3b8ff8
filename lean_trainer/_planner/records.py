"""A plan, and what it rests on, as plain data: for a checkpoint, or for another rank."""

from collections.abc import Mapping
from typing import Any

from lean_trainer._core.encoding.tree import storable
from lean_trainer._core.state.holders import is_ours
from lean_trainer._planner.constraints import Constraints, conflict, traits_of
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.strategy import BuiltInStrategy, Strategy
from lean_trainer._step.facts import StepFacts
from lean_trainer._step.job import Job
from lean_trainer._step.losses.weighting import FIXED, MEAN, SUM, Weighting

# Each table maps a key of the stored format, which never changes, to the attribute that has its value.

#: These decide when a run looks for another plan.
_REPLANNING = {"layout": "layout", "retryable": "retryable", "strained": "strained", "repaid_from": "repaid_from"}
_PLAN = _REPLANNING | {
    "predicted_bytes": "predicted_bytes", "predicted_seconds": "predicted_seconds",
    "grain": "bucketing", "notes": "notes",
}  # fmt: skip
_FINDINGS = {
    "double_backward": "double_backward", "uneven": "uneven", "widen_frozen": "upcast_frozen",
    "wild_gradients": "nonfinite_gradients", "reads_counts": "reads_counts", "smallest_piece": "min_microbatch_rows",
}  # fmt: skip
_WEIGHTING = {key: key for key in ("kinds", "whole", "clamped", "adds_up", "divisors", "scheduled", "forms")}
#: Every setting of every built-in strategy. The settings of a user's own strategy are stored under their own names.
_SETTINGS = {
    "fidelity": "fidelity", "_idle": "is_noop", "_excuse": "noop_reason", "_aside": "is_side_option",
    "_automatic": "is_automatic", "_fixed": "is_fixed", "_traits": "implied_traits",
    # autocast, half, channels_last, compile and cuda_graph
    "dtype": "dtype", "initial_scale": "initial_scale", "keep": "keep", "compensated": "compensated",
    "_careful": "_careful", "_inner_recompute": "_inner_recompute",
    "without_grad": "_without_grad", "recomputing": "_recomputing",
    # checkpointing
    "_blocks": "_blocks", "_found": "_total_blocks", "_avoid": "_avoid", "_copy_inputs": "_copy_inputs",
    "_tapes": "_op_ranges", "_failure": "_failure",
    # microbatch and chunked_loss
    "rows": "rows", "_pieces": "microbatches", "_smallest": "_min_rows", "_caveat": "_caveat", "_heads": "_heads",
    "whole_heads": "_whole",
    # tiling
    "tile_bytes": "_tile_bytes", "by_block": "_by_block", "random": "_random",
    # offloading and several ranks
    "_quota": "_quota", "_fraction": "_fraction", "_names": "streamed_names", "_bytes": "_bytes",
    "_stay": "resident_names", "_ranks": "_world_size",
}  # fmt: skip
_SETTING_KEYS = {name: key for key, name in _SETTINGS.items()}
#: Constructor arguments. If the user has changed one since, the stored plan no longer applies.
_ARGUMENTS = ("dtype", "rows", "compensated")


def fields(value: object, names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(value, name) for key, name in names.items()}


def arguments(record: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: record[key] for key, name in names.items()}


def of_plan(plan: Plan) -> dict[str, Any]:
    return fields(plan, _PLAN) | {"strategies": list(map(_of_strategy, plan.strategies))}


def _of_strategy(strategy: Strategy) -> dict[str, Any]:
    keys = _SETTING_KEYS if isinstance(strategy, BuiltInStrategy) else {}
    settings = {keys.get(name, name): value for name, value in vars(strategy).items()}
    return {"name": strategy.name, "text": strategy.describe(), "settings": storable(settings)}


def _strategy_of(record: dict[str, Any], constraints: Constraints) -> Strategy | None:
    own = next((s for s in (*constraints.required, *constraints.optional) if s.name == record["name"]), None)
    stored = {key if hasattr(own, key) else _SETTINGS.get(key, key): v for key, v in record["settings"].items()}
    if own is None or any(vars(own).get(name) not in (None, stored[name]) for name in stored.keys() & _ARGUMENTS):
        return None
    if stored.get("noop_reason") == "there is no card":  # Plans are compared by their texts, and this one is older.
        stored["noop_reason"] = "there is no GPU"
    known = {name: value for name, value in stored.items() if hasattr(own, name)}
    strategy = own.with_settings(**known | {"is_fixed": False})
    # A user's own strategy may have settings that cannot be stored, and only its description tells them apart.
    return strategy if is_ours(strategy.describe) or strategy.describe() == record["text"] else None


def plan_of(record: dict[str, Any] | None, job: Job, constraints: Constraints) -> Plan | None:
    """None for a plan that the user's arguments now rule out."""
    if not record or None in (strategies := [_strategy_of(each, constraints) for each in record["strategies"]]):
        return None
    plan = Plan(tuple(filter(None, strategies)), **arguments(record, _PLAN))
    return None if constraints.objection(plan) or conflict(plan.strategies, traits_of(job)) else plan


def conduct(record: dict[str, Any]) -> dict[str, Any]:
    return arguments(record, _REPLANNING)


def of_findings(facts: StepFacts) -> dict[str, Any]:
    return fields(facts, _FINDINGS) | {"weighting": facts.weighting and fields(facts.weighting, _WEIGHTING)}


def restore_findings(facts: StepFacts, record: dict[str, Any]) -> None:
    vars(facts).update(arguments(record, _FINDINGS), weighting=record["weighting"] and _weighting(record["weighting"]))


def _weighting(record: dict[str, Any]) -> Weighting:
    if "kinds" in record:
        return Weighting(**{_WEIGHTING[key]: value for key, value in record.items()})
    # The older record has a flag for each term: means beside constants, or else all sums.
    other = FIXED if any(record["growing"]) else SUM
    return Weighting(tuple(MEAN if grows else other for grows in record["growing"]), clamped=record["clamped"])
