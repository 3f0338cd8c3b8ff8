"""The search spaces for one batch, profiled as they are needed and pruned as strategies fail."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lean_trainer._costs.cost import Basis
from lean_trainer._costs.machine import machine_for
from lean_trainer._errors import Unsuitable, summary
from lean_trainer._job import Job
from lean_trainer._planning.profiling import profile
from lean_trainer._planning.rules import Rules, conflict, traits_of
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.search import Axis, Choice, Space
from lean_trainer.strategies.base import Situation, Strategy

_log = logging.getLogger("lean_trainer")


@dataclass
class Measured:
    """One set of profiled strategies. `basis` is None if it does not fit or does not run."""

    strategies: Choice
    basis: Basis | None = None
    error: Exception | None = None
    whole: bool = False


class Catalogue:
    def __init__(self, job: Job, rules: Rules, batch: Any, limit: int | None) -> None:
        self._job, self._rules, self._batch, self._limit = job, rules, batch, limit
        self._strategies = {strategy.name: strategy for strategy in (*rules.required, *rules.optional)}
        self._required = {strategy.name for strategy in rules.required}
        self._traits = traits_of(job)
        self._broken: list[set[str]] = []
        self._options: dict[object, Sequence[Strategy]] = {}
        self.measured: dict[object, Measured] = {}
        #: Why a strategy is not on offer.
        self.reasons: dict[str, str] = {}
        #: Counts the changes that make an earlier search stale.
        self.revision = 0

    def is_required(self, strategy: Strategy) -> bool:
        return strategy.name in self._required

    def sound(self, choice: Choice) -> bool:
        names = {strategy.name for strategy in choice}
        return conflict(choice, self._traits) is None and not any(broken <= names for broken in self._broken)

    def variants(self, level: str) -> list[Choice]:
        """Each sound choice of profiled strategies, the likely fastest first."""
        machine = machine_for(self._job.device)
        axes = self._axes(level, None)
        options = [[*(() if axis.required else [None]), *axis.options] for axis in axes]
        choices = [tuple(option for option in choice if option) for choice in itertools.product(*options)]
        stated = tuple(s for s in self._rules.required if not s.profiled)
        order = list(self._strategies)

        def rank(choice: Choice) -> tuple[float, int, list[int]]:
            dtype = arithmetic(choice)
            return machine.slowdown(dtype) / machine.rate(dtype), len(choice), [order.index(s.name) for s in choice]

        sound = [choice for choice in choices if self.sound((*choice, *stated))]
        if not sound:
            found = conflict((*choices[0], *stated), self._traits) or "the required strategies fail together"
            raise ValueError(f"{found}. Remove one of them, or leave the choice to the planner.")
        return sorted(sound, key=rank)

    def space(self, variant: Choice, level: str) -> Space | None:
        basis = self.measure(variant).basis
        return None if basis is None else Space(basis, variant, self._axes(level, basis), self.sound)

    def spaces(self, level: str) -> Iterator[Space]:
        """Those that have been profiled so far."""
        for variant in self.variants(level):
            if self.is_measured(variant) and (space := self.space(variant, level)):
                yield space

    def is_measured(self, variant: Choice) -> bool:
        return _key(variant) in self.measured

    def measure(self, variant: Choice, *, on_host: bool = False) -> Measured:
        key = _key(variant)
        if key not in self.measured or on_host:
            entry = self.measured[key] = Measured(variant)
            try:
                entry.basis = profile(
                    self._job, variant, self._batch, None if on_host else self._limit, on_host=on_host
                )
            except Exception as error:
                entry.error = released(error)
            _log.debug("profiled %s: %s", variant, summary(entry.error) if entry.error else "done")
            if entry.error is not None and not isinstance(entry.error, torch.OutOfMemoryError):
                self._profile_failed(variant, entry.error)
            elif entry.basis is not None:
                self._check_range(variant, entry.basis)
        return self.measured[key]

    def measure_whole(self, basis: Basis) -> bool:
        """Profiles every row, once, after an estimate from a few has proved far off."""
        entry = next(entry for entry in self.measured.values() if entry.basis is basis)
        if entry.whole or basis.profile.scale == 1:
            return False
        entry.whole = True
        try:
            again = profile(self._job, entry.strategies, self._batch, self._limit, whole=True)
        except Exception as error:
            released(error)
            return False
        if again.profile.scale == 1:
            entry.basis = again
        return entry.basis is again

    def _check_range(self, variant: Choice, basis: Basis) -> None:
        if not basis.finite and basis.compute_dtype is torch.float16:
            for strategy in variant:
                if strategy._arithmetic() is not None and not self.is_required(strategy):
                    self.reject(variant, Unsuitable(strategy.name, "the loss is not finite in fp16"))

    def _profile_failed(self, variant: Choice, error: Exception) -> None:
        if isinstance(error, Unsuitable):
            self.reject(variant, error)
        elif not self._amend(variant, error):
            for strategy in variant:
                self.reasons.setdefault(strategy.name, f"the step fails under it ({summary(error)})")

    def reject(self, choice: Choice, error: Exception) -> None:
        """Takes what failed off the offer. Raises if the user demanded it, or if the error is their own."""
        self.revision += 1
        blamed = [s for s in choice if not isinstance(error, Unsuitable) or s.name == error.strategy]
        if self._amend(blamed, error):
            return
        optional = {strategy.name for strategy in blamed} - self._required
        if not optional:
            raise refusal(error) if isinstance(error, Unsuitable) else error
        self._broken.append(optional)
        reason = error.reason if isinstance(error, Unsuitable) else f"the step fails under it ({summary(error)})"
        if len(optional) == 1:
            self.reasons[optional.copy().pop()] = reason

    def situation(self, basis: Basis | None) -> Situation:
        job = self._job
        return Situation(job.model, job.device, job.findings, job.own_optimizer, basis)

    def forget_options(self) -> None:
        self._options.clear()
        self.revision += 1

    def _amend(self, blamed: Sequence[Strategy], error: Exception) -> bool:
        for strategy in blamed:
            current = self._strategies.get(strategy.name)
            amended = current and current._amended(error, required=self.is_required(strategy))
            if amended:
                self._strategies[strategy.name] = amended
                self.forget_options()
                return True
        return False

    def _axes(self, level: str, basis: Basis | None) -> list[Axis]:
        """The profiled strategies' options without a basis, and the others' with one."""
        axes = []
        for name, strategy in self._strategies.items():
            required = name in self._required
            if strategy.profiled != (basis is None) or {name} in self._broken:
                continue
            if not required and not self._rules.allows(strategy, level, required=False):
                continue
            try:
                options = self._allowed(strategy, level, basis)
            except Unsuitable as error:
                if required:
                    raise refusal(error) from None
                self.reasons[name] = error.reason
            else:
                axes.append(Axis([option for option in options if required or not option._idle], required))
        return axes

    def _allowed(self, strategy: Strategy, level: str, basis: Basis | None) -> list[Strategy]:
        found = conflict([strategy], self._traits)
        if found:
            raise Unsuitable(strategy.name, found.removeprefix(f"{strategy.name} "))
        if (strategy.name, basis) not in self._options:
            self._options[strategy.name, basis] = strategy.options(self.situation(basis))
        offered = self._options[strategy.name, basis]
        options = [o for o in offered if self._rules.allows(o, level, required=self.is_required(strategy))]
        if not offered:
            raise Unsuitable(strategy.name, "it has no option for this model")
        if not options:
            raise Unsuitable(strategy.name, f"it needs fidelity={offered[0].fidelity!r} ({offered[0].describe()})")
        return options


def arithmetic(choice: Choice) -> torch.dtype | None:
    return next(filter(None, (strategy._arithmetic() for strategy in choice)), None)


def refusal(error: Unsuitable) -> ValueError:
    return ValueError(
        f"{error.strategy} is required but cannot be used here: {error.reason}. Remove it from strategies=, "
        "and the planner will find another way."
    )


def _key(variant: Choice) -> object:
    return tuple(map(repr, variant))
