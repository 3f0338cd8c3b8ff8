"""The search spaces for one batch, profiled as they are needed and pruned as strategies fail."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from lean_trainer._costs.basis import Basis
from lean_trainer._costs.machine import machine_for
from lean_trainer._errors import Unsuitable, summary
from lean_trainer._job import Job
from lean_trainer._memory import link
from lean_trainer._planning.profiling import profile
from lean_trainer._planning.rules import Rules, conflict, traits_of
from lean_trainer._planning.sandbox import released
from lean_trainer._planning.search import Axis, Choice, Space
from lean_trainer.strategies._accelerator import Accelerator
from lean_trainer.strategies.base import Situation, Strategy

_log = logging.getLogger("lean_trainer")


@dataclass
class Measured:
    """One set of profiled strategies. `basis` is None if it does not fit or does not run."""

    strategies: Choice
    basis: Basis | None = None
    error: Exception | None = None
    whole: bool = False
    #: The last resorts without which it could not be profiled.
    aids: Choice = ()

    @property
    def lacked_room(self) -> bool:
        return isinstance(self.error, torch.OutOfMemoryError)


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
        #: Those that were passed over without a profile, for their 16-bit copies of the weights.
        self.wasteful: set[str] = set()
        #: Counts the changes that make an earlier search stale.
        self.revision = 0
        #: The accelerators that every variant must have, because they are being tried or have won.
        self.added: list[str] = []
        #: Whether last resorts are on offer.
        self.desperate = any(strategy._last_resort for strategy in rules.required)

    def is_required(self, strategy: Strategy) -> bool:
        return strategy.name in self._required

    def current(self, option: Strategy) -> Strategy:
        """The strategy that an option is a form of, with all that has been learnt about it."""
        return self._strategies.get(option.name, option)

    def is_a_burden(self, strategy: Strategy) -> bool:
        """Whether only a lack of memory would have put it in a plan."""
        return (
            not (self.is_required(strategy) or strategy._accelerates or strategy._spreads)
            and strategy._arithmetic() is None
        )

    def accelerators(self, level: str) -> list[Accelerator]:
        optional = (s for s in self._strategies.values() if isinstance(s, Accelerator) and not self.is_required(s))
        return [strategy for strategy in optional if self._rules.allows(strategy, level, required=False)]

    def call_up_last_resorts(self) -> bool:
        """Returns whether that offers anything new."""
        if self.desperate or not link.is_remote(self._job.device) or not self._last_resorts():
            return False
        self.desperate = True
        self.measured = {key: entry for key, entry in self.measured.items() if not entry.lacked_room}
        self.revision += 1
        return True

    def _last_resorts(self) -> Choice:
        """The first that has an effect, in its leanest form."""
        found = (s for s in self._strategies.values() if s._fetches and self.sound((s,)))
        leanest = (o for s in found for o in s.options(self.situation(None))[-1:] if not o._idle)
        return tuple(itertools.islice(leanest, 1))

    def sound(self, choice: Choice) -> bool:
        names = {strategy.name for strategy in choice}
        return conflict(choice, self._traits) is None and not any(broken <= names for broken in self._broken)

    def variants(self, level: str) -> list[Choice]:
        """Each sound choice of profiled strategies, the likely fastest first."""
        machine = machine_for(self._job.device)
        axes = self._axes(level, None)
        options = [[*(() if axis.required else [None]), *axis.options] for axis in axes]
        choices = [tuple(option for option in choice if option) for choice in itertools.product(*options)]
        for name in self.added:
            if not any(option.name == name for axis in axes for option in axis.options):
                raise Unsuitable(name, getattr(self._strategies[name], "_excuse", "") or self.reasons.get(name, ""))
        stated = tuple(s for s in self._rules.required if not s.profiled)
        order = list(self._strategies)

        def rank(choice: Choice) -> tuple[float, bool, int, list[int]]:
            dtype = arithmetic(choice)
            lean = -1 if self.desperate and not any(s._last_resort for s in self._rules.required) else 1
            places = [lean * order.index(strategy.name) for strategy in choice]
            return (
                machine.slowdown(dtype) / machine.rate(dtype),
                self.is_wasteful(choice),
                lean * len(choice),
                sorted(places),
            )

        sound = [choice for choice in choices if self.sound((*choice, *stated))]
        if not sound:
            found = conflict((*choices[0], *stated), self._traits) or "the required strategies fail together"
            raise ValueError(f"{found}. Remove one of them, or leave the choice to the planner.")
        return sorted(sound, key=rank)

    def is_wasteful(self, variant: Choice) -> bool:
        """Whether it keeps 16-bit copies of the weights on a card that has no room for the plain ones' training."""
        return self._crowded and arithmetic(variant) is not None and not any(s._narrows for s in variant)

    @cached_property
    def _crowded(self) -> bool:
        job, footprints = self._job, self._job.optimizer_facts().footprints
        needed = sum(8 * parameter.numel() + footprints[parameter].state for parameter in job.trainable())
        return link.is_remote(job.device) and needed > job.meter.room

    def drop_accelerator(self) -> bool:
        """Gives up one that the user has named, since none may stop a run. Returns whether there was one."""
        named = [s for s in self._strategies.values() if s._accelerates and self.is_required(s) and not s._idle]
        for strategy in sorted(named, key=lambda strategy: strategy.order)[-1:]:
            self.reject((strategy,), Unsuitable(strategy.name, "no plan with it fits the budget"))
        return bool(named)

    def space(self, variant: Choice, level: str) -> Space | None:
        basis = self.measure(variant).basis
        return None if basis is None else Space(basis, variant, self._axes(level, basis), self.sound)

    def spaces(self, level: str) -> Iterator[Space]:
        """Those that have been profiled so far."""
        for variant in self.variants(level):
            if self.is_measured(variant) and (space := self.space(variant, level)):
                yield space

    def is_measured(self, variant: Choice) -> bool:
        return _key(variant) in self.measured or _key(_traced(variant)) in self.measured

    def measure(self, variant: Choice, *, on_host: bool = False) -> Measured:
        key, traced = _key(variant), _traced(variant)
        if key in self.measured and not on_host:
            return self.measured[key]
        if key != _key(traced):
            entry = self._derived(variant, self.measure(traced, on_host=on_host))
        else:
            entry = self._profiled(variant, (), on_host)
            while (
                self.desperate and entry.lacked_room and not (on_host or entry.aids) and (aids := self._last_resorts())
            ):
                aided = self._profiled(variant, aids, on_host)
                if isinstance(aided.error, Unsuitable) and aided.error.strategy in {aid.name for aid in aids}:
                    self.reject(aids, aided.error)
                else:
                    entry = aided
        self.measured[key] = entry
        if entry.error is not None and not entry.lacked_room:
            self._profile_failed(variant, entry.error)
        elif entry.basis is not None:
            self._check_range(variant, entry.basis)
        return entry

    def _profiled(self, variant: Choice, aids: Choice, on_host: bool) -> Measured:
        entry, limit = Measured(variant, aids=aids), None if on_host else self._limit
        try:
            entry.basis = profile(self._job, (*variant, *aids), self._batch, limit, on_host=on_host)
        except Exception as error:
            entry.error = released(error)
        _log.debug("profiled %s: %s", (*variant, *aids), summary(entry.error) if entry.error else "done")
        return entry

    def _derived(self, variant: Choice, source: Measured) -> Measured:
        entry = Measured(variant, error=source.error if source.lacked_room else None)
        try:
            if (basis := source.basis) is not None:
                for strategy in sorted(variant, key=lambda strategy: strategy.order):
                    basis = strategy._derive(basis)
                entry.basis = basis
        except Unsuitable as error:
            entry.error = error
        return entry

    def measure_whole(self, basis: Basis) -> bool:
        """Profiles every row, once, after an estimate from a few has proved far off."""
        entry = next((entry for entry in self.measured.values() if entry.basis is basis), None)
        if entry is None:
            return False
        entry = self.measured[_key(_traced(entry.strategies))]
        if entry.whole or basis.profile.scale == 1:
            return False
        entry.whole = True
        try:
            again = profile(self._job, (*entry.strategies, *entry.aids), self._batch, self._limit, whole=True)
        except Exception as error:
            released(error)
            return False
        if again.profile.scale == 1:
            entry.basis = again
            derived = [
                k
                for k, e in self.measured.items()
                if e is not entry and _key(_traced(e.strategies)) == _key(entry.strategies)
            ]
            for key in derived:
                del self.measured[key]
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
        return Situation(
            job.model,
            job.device,
            job.findings,
            job.own_optimizer or (job.own_rate and not any(s._permanent for s in self._rules.required)),
            basis,
            "double_backward" in self._traits,
            "phases" in self._traits,
            job.world,
        )

    def forget_options(self) -> None:
        self._options.clear()
        self.revision += 1

    def _amend(self, blamed: Sequence[Strategy], error: Exception) -> bool:
        for strategy in sorted(blamed, key=lambda s: (not s._accelerates, -s.order * s._accelerates)):
            current = self._strategies.get(strategy.name)
            amended = current and current._amended(error, required=self.is_required(strategy))
            if amended:
                self._strategies[strategy.name] = amended
                self.forget_options()
                return True
        return False

    def _axes(self, level: str, basis: Basis | None) -> list[Axis]:
        """The profiled strategies' options without a basis, and the others' with one."""
        axes: list[Axis] = []
        spreads: list[Axis] = []
        for name, strategy in self._strategies.items():
            required = name in self._required
            if strategy.profiled != (basis is None) or {name} in self._broken:
                continue
            held_back = (
                name not in self.added if strategy._accelerates else strategy._last_resort and not self.desperate
            )
            if not required and (held_back or not self._rules.allows(strategy, level, required=False)):
                continue
            try:
                options = self._allowed(strategy, level, basis)
            except Unsuitable as error:
                if required:
                    raise refusal(error) from None
                self.reasons[name] = error.reason
            else:
                useful = [option for option in options if required or not option._idle]
                (spreads if strategy._spreads else axes).append(Axis(useful, required or name in self.added))
        return axes if basis is None else axes + self._one_of(spreads)

    def _one_of(self, spreads: list[Axis]) -> list[Axis]:
        """Several ranks need one way to work together, and a lone process only one that the user has named."""
        named = [axis for axis in spreads if axis.required]
        if named or self._job.world.size == 1:
            return named
        if not (options := [option for axis in spreads for option in axis.options]):
            reasons = "".join(f" {n} {why}." for n, why in self.reasons.items() if self._strategies[n]._spreads)
            raise ValueError(
                f"Several ranks need a way to work together, such as 'ddp', and none is on offer.{reasons}"
            )
        return [Axis(options, True)]

    def _allowed(self, strategy: Strategy, level: str, basis: Basis | None) -> list[Strategy]:
        found = conflict([strategy], self._traits)
        if found:
            raise Unsuitable(strategy.name, found.removeprefix(f"{strategy.name} "))
        if (strategy.name, basis) not in self._options:
            self._options[strategy.name, basis] = (
                [strategy] if strategy._fixed else strategy.options(self.situation(basis))
            )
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


def _traced(variant: Choice) -> Choice:
    return tuple(filter(None, (strategy._traced() for strategy in variant)))


def _key(variant: Choice) -> object:
    return tuple(map(repr, variant))
