"""How large a Llama trains inside a budget, with full fp32 AdamW? The width is Llama 2 7B's, which has 32 layers.

python examples/benchmarks/largest.py --layers 40 32 24    # stops at the largest that trains
"""

import argparse
import functools
import resource
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from processes import Child, Report, find_machine, stay_forkable

stay_forkable()

import lean
from clock import Clock
from measure import long_loader
from rows import Row
from table import gigabytes, markdown
from transformers import LlamaConfig, LlamaForCausalLM
from weights import build_quickly
from workloads import text

SHAPE = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
WARM_UP = 2


def train(layers: int, row: Row, arguments: argparse.Namespace) -> Report:
    """Builds the model here, since pages shared with the parent could not be given back to make room for state."""
    start = time.monotonic()
    config = LlamaConfig(**SHAPE, num_hidden_layers=layers, max_position_embeddings=arguments.length, use_cache=False)
    model = build_quickly(lambda: LlamaForCausalLM(config))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Built {parameters / 1e9:.2f}B parameters in {time.monotonic() - start:.0f} s.")
    if arguments.verbose:
        lean.log_everything()
    loader = long_loader([text(arguments.rows, arguments.length, config.vocab_size)])
    clock = Clock(arguments.steps, WARM_UP)
    report = lean.train(model, loader, 1, clock, row) | clock.report()
    return report | {"parameters": parameters, "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[32])
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--budget", default="24GB")
    parser.add_argument("--steps", type=int, default=5, help=f"of which the first {WARM_UP} are not timed")
    parser.add_argument("--exclude", nargs="+", default=[], metavar="STRATEGY")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for each size")
    parser.add_argument("--verbose", action="store_true", help="show lean_trainer's debug log")
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}.")
    try:
        row = Row.parse(f"llama:{arguments.budget}:standard:{','.join(f'-{name}' for name in arguments.exclude)}")
    except ValueError as error:
        parser.error(str(error))
    print(find_machine())
    for layers in sorted(set(arguments.layers), reverse=True):
        print(f"\n--- {layers} layers")
        report = Child(functools.partial(train, layers, row, arguments), arguments.timeout).finish()
        if "error" in report:
            print(f"{layers} layers do not train: {report['error']}")
            continue
        figures = {
            "Layers": str(layers),
            "Parameters": f"{report['parameters'] / 1e9:.2f}B",
            "Batch": f"{arguments.rows} \N{MULTIPLICATION SIGN} {arguments.length}",
            "Budget": row.budget,
            "Driver's peak": gigabytes(report.get("peak_bytes")),
            "Host's peak": gigabytes(report["host_bytes"]),
            "First update": f"{report['first_seconds']:.0f} s",
            "Step": f"{report['seconds']:.2f} s",
            "Tokens a second": f"{arguments.rows * arguments.length / report['seconds']:,.0f}",
            "Last loss": f"{report['loss']:.4g}",
            "Plan": ", ".join(report["strategies"]),
        }
        print("", report["plan"], "", markdown(figures, [figures.values()]), sep="\n")
        return int(report.get("peak_bytes", 0) > (row.bytes or float("inf")))
    return 1


if __name__ == "__main__":
    sys.exit(main())
