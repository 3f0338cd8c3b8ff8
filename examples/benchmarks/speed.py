"""Speed and memory of Trainer against a plain loop with bf16 autocast, fused AdamW and no memory limit.

python examples/benchmarks/speed.py                  # the rows that the docs quote
python examples/benchmarks/speed.py llama:24GB mlp:6GB:exact
"""

import argparse
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROWS = ["llama:12GB", "t5:12GB", "gpt2:12GB", "resnet:7GB"]


def start(row: str) -> subprocess.Popen[str]:
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, str(HERE / "measure.py"), *row.split(":")]
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": path},
    )


def driver_bytes(pid: int) -> int:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return max((int(used) << 20 for owner, used in rows if int(owner) == pid), default=0)


@contextmanager
def watching(pid: int) -> Iterator[list[int]]:
    """Collects the driver's figure for a process, about twenty times a second."""
    readings = [0]
    done = threading.Event()

    def poll() -> None:
        while not done.wait(0.03):
            readings.append(driver_bytes(pid))

    watcher = threading.Thread(target=poll)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()


def finish(row: str, process: subprocess.Popen[str]) -> dict[str, Any] | None:
    """Lets a waiting process run to its end."""
    with watching(process.pid) as readings:
        lines = process.communicate("\n")[0].splitlines()
    print(f"--- {row}", *lines, sep="\n", flush=True)
    return json.loads(lines[-1]) | {"memory": max(readings)} if process.returncode == 0 else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="WORKLOAD:BUDGET[:FIDELITY]")
    rows = parser.parse_args().rows
    processes = {row: start(row) for row in dict.fromkeys([*(row.partition(":")[0] for row in rows), *rows])}
    for process in processes.values():
        assert process.stdout is not None
        process.stdout.readline()
    results = {row: finish(row, process) for row, process in processes.items()}

    print("\n| Workload | Plain | Budget | Driver's peak | Predicted | Step | Speed | First update | Plan |")
    print("|---" * 9 + "|")
    broken = False
    for row in rows:
        name, budget, *_ = row.split(":")
        plain, lean = results[name], results[row]
        broken |= lean is None or lean["memory"] > lean["budget"]
        if lean is None:
            print(f"| {name} | | {budget} | failed |")
            continue
        cells = [
            name,
            f"{plain['step'] * 1e3:.0f} ms, {plain['memory'] / 1e9:.1f} GB" if plain else "does not run",
            budget,
            f"{lean['memory'] / 1e9:.2f} GB",
            f"{lean['predicted'] / 1e9:.2f} GB",
            f"{lean['step'] * 1e3:.0f} ms",
            f"{plain['step'] / lean['step']:.2f}x" if plain else "",
            f"{lean['first']:.0f} s",
            ", ".join(lean["plan"]),
        ]
        print("| " + " | ".join(cells) + " |")
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
