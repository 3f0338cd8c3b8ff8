"""What to measure: a workload, a budget, a fidelity, and any strategies picked by hand."""

import re
from collections.abc import Collection
from dataclasses import dataclass

WORKLOADS = ("llama", "clipped", "lora8b", "lora8b-long", "full8b", "dpo", "distil", "long", "embed", "volume")
WORKLOADS += ("clip", "experts", "t5", "gpt2", "resnet", "mlp", "uneven")
FIDELITIES = ("exact", "standard", "compressed", "any", "auto")
RUNNERS = ("plain", "lean", "peer", "hand")
FORM = "WORKLOAD:BUDGET[:FIDELITY[:+STRATEGY,-EXCLUDED,...]]"
#: Their peers have one setting, and run with the memory that it takes.
SPECIALISED = ("lora8b", "lora8b-long", "dpo", "distil")
DEFAULT_ROWS = (
    *("llama:24GB", "llama:12GB", "llama:12GB:compressed", "llama:4GB", "clipped:24GB", "clipped:12GB"),
    *("lora8b:24GB", "lora8b:19GB", "lora8b:12GB", "lora8b-long:12GB", "full8b:24GB"),
    *("dpo:24GB", "dpo:8GB", "distil:24GB", "distil:8GB", "long:12GB", "long:6GB", "embed:6GB", "volume:16GB"),
    *("clip:12GB", "experts:12GB", "t5:12GB", "gpt2:12GB", "resnet:7GB", "mlp:4.5GB:compressed", "uneven:10GB"),
)
_FUSED = "+half,+chunked_loss,+compile"
#: For each row, the picks that its own plan is compared with.
_OTHER_PLANS = {
    "llama:12GB": (f"{_FUSED},+microbatch", f"{_FUSED},+offload_activations"),
    "llama:12GB:compressed": (
        f"{_FUSED},+state_8bit,-offload_optimizer",
        f"{_FUSED},+state_8bit,+offload_optimizer",
        f"{_FUSED},-state_8bit",
    ),
    "llama:24GB": (
        f"{_FUSED},-offload_optimizer",
        f"{_FUSED},+step_in_backward,+offload_optimizer",
        f"{_FUSED},+microbatch",
    ),
    "llama:4GB": ("-offload_activations",),
    "t5:12GB": ("+half,+compile,-cuda_graph", "+half,+compile,+cuda_graph,-checkpointing", "+compile,-half,-autocast"),
    "gpt2:12GB": (
        f"{_FUSED},-step_in_backward,-offload_optimizer,-microbatch",
        f"{_FUSED},+step_in_backward,+offload_optimizer",
        f"{_FUSED},+microbatch,+cuda_graph,-checkpointing",
        "+autocast,+chunked_loss,+compile",
    ),
    "resnet:7GB": (
        "+half,+channels_last,+compile,+cuda_graph",
        "+half,+channels_last,+compile,-cuda_graph",
        "+half,+channels_last,+cuda_graph,-compile",
        "+autocast,+channels_last,-cuda_graph,-compile",
    ),
    "mlp:4.5GB:compressed": ("+cuda_graph", "+offload_optimizer", "-step_in_backward"),
    "uneven:10GB": (f"{_FUSED},+offload_optimizer", f"{_FUSED},+microbatch"),
}
SWEPT_ROWS = tuple(_OTHER_PLANS)


@dataclass(frozen=True)
class Row:
    workload: str
    budget: str = "free"
    fidelity: str = "standard"
    strategies: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Row":
        fields = text.split(":")
        if not 2 <= len(fields) <= 4:
            raise ValueError(f"Cannot read the row {text!r}. Write it as {FORM}.")
        workload, budget, fidelity, options = fields + [""] * (4 - len(fields))
        fidelity = fidelity or cls.fidelity
        for kind, name, known in (("workload", workload, WORKLOADS), ("fidelity", fidelity, FIDELITIES)):
            if name not in known:
                raise ValueError(f"Unknown {kind} {name!r} in {text!r}. Choose from: {', '.join(known)}.")
        if not re.fullmatch(r"free|\d+(\.\d+)?GB", budget):
            raise ValueError(f"Cannot read the budget in {text!r}. Write it as 12GB, 4.5GB or free.")
        picks = options.split(",") if options else []
        if not all(re.fullmatch(r"[+-]\w+", pick) for pick in picks):
            raise ValueError(f"Cannot read the options in {text!r}. Write them as +half,-compile.")
        strategies, exclude = (tuple(pick[1:] for pick in picks if pick[0] == sign) for sign in "+-")
        return cls(workload, budget, fidelity, strategies, exclude)

    @property
    def bytes(self) -> int | None:
        return None if self.budget == "free" else round(float(self.budget.removesuffix("GB")) * 1e9)

    @property
    def options(self) -> str:
        return ",".join([*(f"+{name}" for name in self.strategies), *(f"-{name}" for name in self.exclude)])

    @property
    def unpicked(self) -> "Row":
        return Row(self.workload, self.budget, self.fidelity)

    def admits(self, names: Collection[str]) -> bool:
        """Whether a plan with those strategies meets this row's picks."""
        return set(self.strategies) <= set(names) and set(self.exclude).isdisjoint(names)

    def seen_by(self, runner: str) -> "Row":
        """Without what that runner ignores, so that rows which differ only there share one measurement."""
        return {
            "plain": Row(self.workload),
            "peer": Row(self.workload, "free" if self.workload in SPECIALISED else self.budget),
            "hand": self.unpicked,
            "lean": self,
        }[runner]

    def __str__(self) -> str:
        return ":".join(filter(None, [self.workload, self.budget, self.fidelity, self.options]))


def swept(rows: list[Row]) -> list[Row]:
    """Each row, followed by its other plans."""
    others = {Row.parse(text): picks for text, picks in _OTHER_PLANS.items()}
    if unknown := [str(row) for row in rows if row not in others]:
        raise ValueError(f"No other plans are listed for {', '.join(unknown)}. Choose from: {', '.join(_OTHER_PLANS)}.")
    return [each for row in rows for each in (row, *(Row.parse(f"{row}:{picks}") for picks in others[row]))]


def configurations(rows: list[Row], runners: list[str]) -> list[tuple[str, Row]]:
    """Each one once, with a workload's plain loop ahead of whatever is compared with it."""
    pairs = ((runner, row.seen_by(runner)) for row in rows for runner in RUNNERS if runner in runners)
    return list(dict.fromkeys(pairs))
