"""Trains each architecture in half of its plain loop's peak at fidelity="exact", and prints a Markdown table.

python tests/sweep.py [names...]
"""

import argparse
import importlib
import io
import os
import sys
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler otherwise logs each start and stop.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from architectures import ARCHITECTURES
from support import drift

COLUMNS = ("Architecture", "Family", "Share of plain peak", "Strategies", "Error of weight change", "Note")


def importable(package):
    try:
        importlib.import_module(package)
    except ImportError:
        return False
    return True


def reason(error):
    # A bare assert has no message, so its source line stands in.
    message = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line
    return f"{type(error).__name__}: {' '.join(message.split())[:160]}".replace("|", "\\|")


def run(architecture, share):
    """The outcome, and the last four cells of the architecture's row."""
    if missing := [package for package in architecture.needs if not importable(package)]:
        return "skipped", ("", "", "", f"skipped: needs {', '.join(missing)}")
    try:
        with redirect_stdout(io.StringIO()):  # The trainer prints its plan and its progress.
            model, batches = architecture.build()
            comparison = architecture.compare(model, batches, share)
    except Exception as error:
        return "failed", ("", "", "", f"failed: {reason(error)}")
    error = drift(comparison.trainer.model, comparison.reference, model)
    strategies = ", ".join(sorted(comparison.names))
    note = "" if share or architecture.share == 0.5 else f"half is out of reach; the budget is {architecture.share:.0%}"
    return "passed", (f"{comparison.share:.0%}", strategies, f"{error:.0e}" if error else "0", note)


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the architectures to run (default: all)")
    parser.add_argument("--share", type=float, help="one budget for all, as a share of the plain loop's peak")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ARCHITECTURES]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(ARCHITECTURES)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The memory report lacks")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    outcomes = Counter()
    for name in arguments.names or ARCHITECTURES:
        outcome, cells = run(ARCHITECTURES[name], arguments.share)
        outcomes[outcome] += 1
        print_row((name, ARCHITECTURES[name].family, *cells))
    print("\n" + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return int("failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
