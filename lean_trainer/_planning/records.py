"""A plan, and what it rests on, as plain data: for a checkpoint, or for another rank."""

import dataclasses
from typing import Any

from lean_trainer._encoding.tree import storable
from lean_trainer._job import Findings, Job
from lean_trainer._losses.weighting import FIXED, MEAN, SUM, Weighting
from lean_trainer._planning.plan import Plan
from lean_trainer._planning.rules import Rules, conflict, traits_of
from lean_trainer.strategies.base import Strategy

#: These decide when a run looks for another plan.
_CONDUCT = ("_layout", "_retryable", "_strained", "_repaid_from")
_PLAN = ("predicted_bytes", "predicted_seconds", "_grain", "_notes", *_CONDUCT)
_FINDINGS = (
    "double_backward",
    "uneven",
    "widen_frozen",
    "wild_gradients",
    "reads_counts",
    "smallest_piece",
)


def fields(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name.lstrip("_"): getattr(value, name) for name in names}


def arguments(record: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: record[name.lstrip("_")] for name in names}


def of_plan(plan: Plan) -> dict[str, Any]:
    strategies = [{"name": s.name, "text": s.describe(), "settings": storable(vars(s))} for s in plan.strategies]
    return fields(plan, _PLAN) | {"strategies": strategies}


def _strategy_of(record: dict[str, Any], rules: Rules) -> Strategy | None:
    own = next((s for s in (*rules.required, *rules.optional) if s.name == record["name"]), None)
    if own is None:
        return None
    settings = {key: value for key, value in record["settings"].items() if hasattr(own, key)}
    asked = {
        key: value for key, value in vars(own).items() if key in ("dtype", "rows", "compensated") and value is not None
    }
    strategy = own._with(**settings | asked | {"_fixed": False})
    return strategy if strategy.describe() == record["text"] else None


def plan_of(record: dict[str, Any] | None, job: Job, rules: Rules) -> Plan | None:
    """None for one that this trainer's arguments rule out."""
    strategies = [_strategy_of(each, rules) for each in record["strategies"]] if record else [None]
    if record is None or None in strategies:
        return None
    plan = Plan(tuple(filter(None, strategies)), **arguments(record, _PLAN))
    return None if rules.objection(plan) or conflict(plan.strategies, traits_of(job)) else plan


def conduct(record: dict[str, Any]) -> dict[str, Any]:
    return arguments(record, _CONDUCT)


def of_findings(findings: Findings) -> dict[str, Any]:
    return fields(findings, _FINDINGS) | {"weighting": findings.weighting and dataclasses.asdict(findings.weighting)}


def restore_findings(findings: Findings, record: dict[str, Any]) -> None:
    vars(findings).update(arguments(record, _FINDINGS), weighting=_weighting(record["weighting"]))


def _weighting(record: dict[str, Any] | None) -> Weighting | None:
    if record is None:
        return None
    if "kinds" in record:
        return Weighting(**record)
    # Stored with a flag for each term: means beside constants, or else all sums.
    other = FIXED if any(record["growing"]) else SUM
    return Weighting(tuple(MEAN if grows else other for grows in record["growing"]), clamped=record["clamped"])
