"""Runs a batch in pieces and adds their gradients up."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lean_trainer import _torch
from lean_trainer._costs.cost import Cost
from lean_trainer._errors import Unsuitable
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.base import Setup, Situation, Strategy

_CUSTOMARY_PIECES = 4


@register
class Microbatch(Strategy):
    """Cuts a batch into pieces of at most `rows` rows, where that is shown to give the whole batch's gradient.

    Without `rows`, the planner takes the largest pieces that fit.
    """

    name = "microbatch"
    _training_only = _leaves_model = True
    _checked = True
    conflicts = {"hidden_state": "the loss would run once for each piece"}

    def __init__(self, rows: int | None = None) -> None:
        if rows is not None and (not isinstance(rows, int) or rows < 1):
            raise ValueError(f"Microbatch(rows={rows!r}) needs a whole number of rows, at least 1.")
        self.rows = rows
        self._pieces = 0
        self._smallest = 1
        self._caveat = ""

    def options(self, situation: Situation) -> Sequence[Strategy]:
        basis = situation._basis
        smallest = situation._findings.smallest_piece
        form = self
        if basis.stateful:
            module = situation.model.get_submodule(basis.stateful[0])
            if not all(isinstance(situation.model.get_submodule(n), _torch.NormWithStatistics) for n in basis.stateful):
                raise Unsuitable(
                    self.name, f"{basis.stateful[0] or 'the model'} changes its state in each forward pass"
                )
            caveat = f"{type(module).__name__} would take its statistics from each piece"
            form, smallest = self._with(fidelity="any", _automatic=False, _caveat=caveat), 2
        elif basis.random:
            form = self._with(
                fidelity="standard", _caveat="random draws, such as dropout's, differ from the whole batch's"
            )
        if basis.rows < 2 * smallest and self.rows is None:
            raise Unsuitable(
                self.name, "the batch has too few rows to cut, or no axis of rows was found; see split_batch"
            )
        sizes, pieces = set(), 2
        while pieces < basis.rows * 2:
            sizes.add(max(smallest, -(-basis.rows // pieces)))
            pieces += max(1, pieces // 4)
        chosen = [self.rows] if self.rows else sorted(sizes, reverse=True)
        return [form._with(rows=rows, _smallest=smallest, _pieces=-(-basis.rows // rows)) for rows in chosen]

    def estimate(self, cost: Cost) -> None:
        cost._piece_rows = self.rows

    def describe(self) -> str:
        text = f"{self._pieces} pieces of up to {self.rows} row{'s' * (self.rows != 1)}" if self._pieces else ""
        return f"{text}; {self._caveat}" if self._caveat else text

    def _customary(self, options: Sequence[Strategy]) -> Strategy:
        return next((o for o in options if getattr(o, "_pieces", 0) >= _CUSTOMARY_PIECES), options[-1])

    @contextmanager
    def apply(self, setup: Setup) -> Iterator[None]:
        setup._piece_rows = self.rows
        setup._smallest_piece = max(self._smallest, setup._findings.smallest_piece)
        yield
