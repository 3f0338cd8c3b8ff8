"""Speed and memory of Trainer, beside a plain loop and the fastest peer of each job.

python examples/benchmarks/speed.py                  # every row
python examples/benchmarks/speed.py llama:24GB mlp:free:exact --runners plain,lean
python examples/benchmarks/speed.py llama:12GB:standard:+half,+checkpointing,-compile
python examples/benchmarks/speed.py gpt2:12GB --sweep --runners lean
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import results
from results import Record
from rows import DEFAULT_ROWS, FORM, RUNNERS, SWEPT_ROWS, Row, configurations, swept
from table import tables


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=FORM)
    parser.add_argument("--runners", default="plain,lean,peer", help=f"a subset of {','.join(RUNNERS)}")
    parser.add_argument("--sweep", action="store_true", help="also time other plans for these rows")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="results here are added to")
    parser.add_argument("--merge", type=Path, nargs="+", default=[], metavar="JSON", help="results from elsewhere")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for each configuration")
    parser.add_argument("--report-only", action="store_true", help="redo the table and the plot, without a GPU")
    parser.add_argument("--verbose", action="store_true", help="show lean_trainer's debug log")
    parser.add_argument("--profile", action="store_true", help="profile two more steps into profile.txt")
    arguments = parser.parse_args()
    arguments.runners = arguments.runners.split(",")
    if not set(arguments.runners) <= set(RUNNERS):
        parser.error(f"--runners takes a subset of {','.join(RUNNERS)}.")
    if missing := [str(path) for path in arguments.merge if not path.is_file()]:
        parser.error(f"--merge cannot find {', '.join(missing)}.")
    try:
        rows = [Row.parse(text) for text in arguments.rows or (SWEPT_ROWS if arguments.sweep else DEFAULT_ROWS)]
        arguments.rows = swept(rows) if arguments.sweep else rows
    except ValueError as error:
        parser.error(str(error))
    return arguments


def measurements(arguments: argparse.Namespace) -> Iterator[Record]:
    # A report needs none of these imports, and their order matters.
    from processes import find_machine, stay_forkable

    stay_forkable()
    from measure import measure_in_child

    machine = find_machine()
    options = {"verbose": arguments.verbose, "profile_to": arguments.out / "profile.txt" if arguments.profile else None}
    measured: dict[tuple[str, Row], Record] = {}
    for runner, row in configurations(arguments.rows, arguments.runners):
        print(f"\n--- {runner} {row}")
        start = time.monotonic()
        chosen = measured.get((runner, row.unpicked)) if row.options else None
        if arguments.sweep and chosen and "strategies" in chosen and row.admits(chosen["strategies"]):
            report = {"outcome": "the chosen plan meets these picks"}
        else:
            report = measure_in_child(runner, row, arguments.timeout, **options)
        record = {"runner": runner, "row": str(row), "time": time.time(), "machine": machine} | report
        measured[runner, row] = record
        record = results.compared(record, measured.get(("plain", row.seen_by("plain"))))
        record = results.against_chosen(record, chosen)
        figures = [f"{key} {record[key]:.4g}" for key in ("seconds", "speed", "peak_bytes", "loss") if key in record]
        summary = record.get("error") or record.get("outcome") or ", ".join(figures)
        print(f"After {time.monotonic() - start:.0f} s: {summary[:300]}")
        yield record


def main() -> int:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    store, broken = arguments.out / "speed.json", False
    records = results.merged(record for path in [store, *arguments.merge] for record in results.load(path))
    for record in () if arguments.report_only else measurements(arguments):
        records = results.merged([*records, record])
        results.save(store, records)
        broken |= record["runner"] == "lean" and ("error" in record or results.over_budget(record))
    if not records:
        sys.exit(f"There are no results in {store}.")
    results.save(store, records)
    text = tables(records)
    (arguments.out / "speed.md").write_text(text, encoding="utf-8")
    print(f"\n{text}")
    try:
        from plot import draw
    except ImportError as error:
        print(f"No plot: {error}.")
    else:
        draw(records, arguments.out / "speed.svg")
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
