"""The measurements of any number of invocations, in one JSON file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rows import Row

#: A "runner", a "row", the "time" and the "machine", and then figures, an "outcome" without any, or an "error".
Record = dict[str, Any]


def load(path: Path) -> list[Record]:
    return json.loads(path.read_text()) if path.exists() else []


def save(path: Path, records: list[Record]) -> None:
    draft = path.with_suffix(".tmp")  # A run that is killed must leave a whole file.
    draft.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
    draft.replace(path)


def merged(records: Iterable[Record]) -> list[Record]:
    """The latest record of each configuration."""
    return list({(r["runner"], r["row"]): r for r in sorted(records, key=lambda record: record["time"])}.values())


def compared(record: Record, plain: Record | None) -> Record:
    """Fixes the speed ratio now, since a later invocation's plain loop may run on another machine."""
    if plain is None or "seconds" not in plain or "seconds" not in record:
        return record
    speed = record["samples_per_second"] / plain["samples_per_second"]
    return record | {"speed": speed, "plain_seconds": plain["seconds"]}


def against_chosen(record: Record, chosen: Record | None) -> Record:
    """The same for a plan with picks, and the one that the planner chose alone."""
    if chosen is None or "seconds" not in chosen or "seconds" not in record:
        return record
    return record | {"against_chosen": chosen["seconds"] / record["seconds"]}


def over_budget(record: Record) -> bool:
    budget = Row.parse(record["row"]).bytes
    return budget is not None and record.get("peak_bytes", 0) > budget
