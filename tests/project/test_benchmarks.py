"""The benchmark's bookkeeping: its rows, its file of results and its tables."""

import ast
import symtable
import sys
from pathlib import Path
from unittest import mock

import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "benchmarks"

with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
    import results
    from rows import DEFAULT_ROWS, RUNNERS, SWEPT_ROWS, Row, configurations, swept
    from table import tables

TIMES = "\N{MULTIPLICATION SIGN}"
PLAN = {
    "predicted_bytes": 11e9,
    "predicted_seconds": 0.55,
    "compile_seconds": 20.0,
    "first_seconds": 30.0,
    "loss": 2.5,
    "strategies": ["half", "checkpointing"],
}


def record(runner, row, seconds=None, *, time=0, **more):
    found = {"runner": runner, "row": str(Row.parse(row).seen_by(runner)), "time": time, "machine": {"gpu": "X"}}
    if seconds:
        found |= {"seconds": seconds, "samples_per_second": 8 / seconds, "peak_bytes": 10e9}
    return found | more


def test_a_row_carries_a_budget_a_fidelity_and_picks():
    row = Row.parse("llama:4.5GB:compressed:+half,-compile,+checkpointing")
    assert row == Row("llama", "4.5GB", "compressed", ("half", "checkpointing"), ("compile",))
    assert row.bytes == 4_500_000_000
    assert Row.parse(str(row)) == row
    assert Row.parse("mlp:free") == Row("mlp", "free", "standard")
    assert Row.parse("mlp:free").bytes is None


@pytest.mark.parametrize(
    "text", ["llama", "lama:12GB", "llama:12", "llama:12GB:fast", "llama:12GB:any:half", "llama:12GB:any:+half:more"]
)
def test_a_bad_row_is_refused_by_name(text):
    with pytest.raises(ValueError, match=text.replace("+", r"\+")):
        Row.parse(text)


def test_rows_share_what_does_not_differ_and_plain_runs_first():
    rows = [Row.parse(text) for text in ("llama:12GB", "llama:12GB:compressed", "llama:12GB:standard:+half")]
    runners = [runner for runner, _ in configurations(rows, RUNNERS[::-1])]
    assert runners == ["plain", "lean", "peer", "hand", "lean", "hand", "lean"]
    assert len(configurations([Row("lora8b", "24GB"), Row("lora8b", "19GB")], ["peer"])) == 1
    assert len(configurations([Row.parse(text) for text in DEFAULT_ROWS], ["lean"])) == len(DEFAULT_ROWS)


def test_a_sweep_sets_other_plans_beside_a_row():
    for row in map(Row.parse, SWEPT_ROWS):
        first, *others = swept([row])
        assert first == row
        assert {other.unpicked for other in others if other.options} == {row}
    with pytest.raises(ValueError, match="No other plans are listed for mlp:free"):
        swept([Row("mlp")])
    chosen, other = record("lean", "t5:12GB", 0.2, **PLAN), record("lean", "t5:12GB:standard:+half", 0.25, **PLAN)
    assert "250 ms in 10.00 GB: 0.80 of the chosen plan's speed" in tables([results.against_chosen(other, chosen)])
    assert results.against_chosen(other, record("lean", "t5:12GB", error="BudgetError")) == other


@pytest.mark.parametrize(("plan", "admitted"), [("half compile", True), ("half microbatch", False), ("compile", False)])
def test_a_sweep_can_tell_picks_that_the_chosen_plan_meets(plan, admitted):
    assert Row.parse("t5:12GB:standard:+half,-microbatch").admits(plan.split()) == admitted


def test_the_latest_record_wins_and_a_ratio_keeps_its_own_plain_loop(tmp_path):
    path, plain = tmp_path / "speed.json", record("plain", "llama:free", 0.4)
    assert results.load(path) == []
    results.save(path, [plain, results.compared(record("lean", "llama:12GB", 0.5), plain)])
    later = record("plain", "llama:free", 0.1, time=1)
    found = {r["runner"]: r for r in results.merged([later, *results.load(path)])}
    assert found["plain"] == later
    assert found["lean"]["speed"] == pytest.approx(0.8)


@pytest.mark.parametrize("plain", [None, record("plain", "llama:free", error="OutOfMemoryError")])
def test_there_is_no_ratio_without_a_plain_time(plain):
    lean = results.compared(record("lean", "llama:12GB", 0.5, **PLAN), plain)
    assert "| 500 ms in 10.00 GB |" in tables([lean])


def test_the_tables_set_the_runners_side_by_side():
    plain = record("plain", "llama:free", 0.4, peak_bytes=80e9)
    others = [
        record("lean", "llama:12GB", 0.5, **PLAN),
        record("hand", "llama:12GB", 0.8, peak_bytes=13e9, recipe="recompute"),
        record("peer", "llama:12GB", 0.2, recipe="a faster one"),
        record("lean", "t5:4GB", error="BudgetError: a | b\nmore"),
        record("peer", "t5:4GB", outcome="does not fit"),
    ]
    lines = tables([plain, *(results.compared(other, plain) for other in others)]).splitlines()
    assert lines[2:5] == [
        f"| llama | 400 ms, 80.00 GB | 12GB | standard | 0.80{TIMES} in 10.00 GB "
        f"| 2.00{TIMES} in 10.00 GB: a faster one "
        f"| 0.50{TIMES} in 13.00 GB (**over budget**): recompute |",
        "| t5 |  | 4GB | standard | failed: BudgetError: a / b | does not fit |  |",
        "",
    ]
    assert lines[7] == (
        "| llama:12GB:standard | 10.00 GB | 11.00 GB (+10%) | 500 ms | 550 ms (+10%) | 400 ms | 30.0 s | 10.0 s "
        "| 2.5 | half, checkpointing |"
    )


def test_each_name_that_the_scripts_import_from_one_another_exists():
    """Most of them need a GPU, so no other test imports them."""
    sources = {path.stem: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.py")}
    names = {module: symtable.symtable(source, module, "exec").get_identifiers() for module, source in sources.items()}
    for script, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module in sources:
                assert {alias.name for alias in node.names} <= set(names[node.module]), script
