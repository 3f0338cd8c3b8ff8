"""The measurements as Markdown."""

from collections.abc import Iterable

from results import Record, over_budget
from rows import FIDELITIES, RUNNERS, WORKLOADS, Row


def markdown(header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    head, *body = ([cell.replace("|", "/") for cell in line] for line in [header, *lines])
    first, *rest = ("| " + " | ".join(cells) + " |" for cells in [head, *body])
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def gigabytes(amount: float | None) -> str:
    return "?" if amount is None else f"{amount / 1e9:.2f} GB"


def failure(error: str) -> str:
    return f"failed: {error.splitlines()[0][:100]}"


def tables(records: list[Record]) -> str:
    found = {(record["runner"], Row.parse(record["row"])): record for record in records}
    rows = {row for runner, row in found if runner == "lean"}
    for runner in ("hand", "peer", "plain"):
        shown = {row.seen_by(runner) for row in rows}
        rows |= {row for owner, row in found if owner == runner and row not in shown}
    speeds, plans = [], []
    for row in sorted(rows, key=_order):
        plain, lean, *others = (found.get((runner, row.seen_by(runner)), {}) for runner in RUNNERS)
        fidelity = f"{row.fidelity} {row.options}".strip()
        speeds.append([row.workload, _cell(plain), row.budget, fidelity, *map(_cell, [lean, *others])])
        if "seconds" in lean:
            plans.append([str(row), *_details(lean)])
    machines = dict.fromkeys(", ".join(f"{key} {value}" for key, value in r["machine"].items()) for r in records)
    speed_header = ["Workload", "Baseline", "Budget", "Fidelity", "`Trainer`", "Peer", "Set by hand"]
    plan_header = ["`Trainer` on", "Driver's peak", "Predicted", "Step", "Predicted", "Plain's step"]
    plan_header += ["First update", "Without compiling", "Last loss", "Plan"]
    parts = [markdown(speed_header, speeds), markdown(plan_header, plans), *(f"Measured with: {m}." for m in machines)]
    return "\n\n".join(parts) + "\n"


def _order(row: Row) -> tuple[int, float, int, str]:
    return WORKLOADS.index(row.workload), row.bytes or float("inf"), FIDELITIES.index(row.fidelity), row.options


def _cell(record: Record) -> str:
    if "seconds" not in record:
        return failure(record["error"]) if "error" in record else record.get("outcome", "")
    peak = gigabytes(record.get("peak_bytes")) + " (**over budget**)" * over_budget(record)
    if record["runner"] == "plain":
        return f"{_milliseconds(record['seconds'])}, {peak}"
    speed = f"{record['speed']:.2f}\N{MULTIPLICATION SIGN}" if "speed" in record else _milliseconds(record["seconds"])
    if "host_bytes_per_parameter" in record:
        return f"{speed} in {peak}: {record['host_bytes_per_parameter']:.1f} host bytes a parameter"
    if "against_chosen" in record:
        return f"{speed} in {peak}: {record['against_chosen']:.2f} of the chosen plan's speed"
    return f"{speed} in {peak}" + (f": {record['recipe']}" if "recipe" in record else "")


def _details(record: Record) -> list[str]:
    first, compiling = record["first_seconds"], record["compile_seconds"]
    return [
        gigabytes(record.get("peak_bytes")),
        _prediction(gigabytes(record["predicted_bytes"]), record["predicted_bytes"], record.get("peak_bytes")),
        _milliseconds(record["seconds"]),
        _prediction(_milliseconds(record["predicted_seconds"]), record["predicted_seconds"], record["seconds"]),
        _milliseconds(record.get("plain_seconds")),
        f"{first:.1f} s",
        "?" if compiling is None else f"{first - compiling:.1f} s",
        f"{record['loss']:.4g}",
        ", ".join(record["strategies"]),
    ]


def _prediction(text: str, predicted: float | None, measured: float | None) -> str:
    return f"{text} ({predicted / measured - 1:+.0%})" if predicted and measured else text


def _milliseconds(seconds: float | None) -> str:
    return "?" if seconds is None else f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"
