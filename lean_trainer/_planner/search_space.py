"""The strategies on offer for one batch: profiled as they are needed, and amended or dropped as they fail."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lean_trainer._core.errors import NoWayAcrossRanks, Unsuitable, summary
from lean_trainer._core.memory import link
from lean_trainer._planner.candidates import Axis, Choice, Space
from lean_trainer._planner.constraints import Constraints, conflict
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.costs.time_model import rates_of
from lean_trainer._planner.profiling import Recordings, profile
from lean_trainer._planner.sandbox import released
from lean_trainer._planner.strategy import PlanSituation, SpeedStrategy, Strategy
from lean_trainer._step.job import Job

_log = logging.getLogger("lean_trainer")
#: The most profiles on the host, and the seconds after which the first that runs must do.
_HOST_PROFILES, _HOST_SECONDS = 3, 10
_NEGLIGIBLE = 0.01


@dataclass
class Measured:
    """The profile of a variant: one choice of profiled strategies. `profiled` is None if it does not fit or run."""

    strategies: Choice
    profiled: ProfiledStep | None = None
    error: Exception | None = None
    #: Whether a profile of every row has been tried.
    whole: bool = False
    #: The last resorts without which it could not be profiled.
    aids: Choice = ()

    @property
    def lacked_room(self) -> bool:
        return isinstance(self.error, torch.OutOfMemoryError)


class SearchSpace:
    """Only profiles need `passes`, and they run under `limit`."""

    def __init__(
        self,
        job: Job,
        constraints: Constraints,
        traits: frozenset[str],
        passes: Recordings | None = None,
        limit: int | None = None,
    ) -> None:
        self._job, self._constraints, self._traits, self._limit = job, constraints, traits, limit
        self._passes = passes or Recordings(job, None)
        self.strategies = {strategy.name: strategy for strategy in (*constraints.required, *constraints.optional)}
        self._required = {strategy.name for strategy in constraints.required}
        #: The names of strategies that have failed together.
        self._broken: list[set[str]] = []
        self._options: dict[object, Sequence[Strategy]] = {}
        self.measured: dict[object, Measured] = {}
        #: Why a strategy is not on offer.
        self.reasons: dict[str, str] = {}
        #: Those that were passed over without a profile, for their 16-bit copies of the weights.
        self.wasteful: set[str] = set()
        #: Counts the changes that make an earlier search stale.
        self.revision = 0
        #: The speed strategies that every variant must have, because they are being tried or have won.
        self.added: list[str] = []
        #: Whether last resorts are on offer.
        self.offers_last_resorts = self._requires_last_resort = any(s.is_last_resort for s in constraints.required)
        #: The bytes that options are sized for. Without a limit it is a guess, or 0.
        self.room = limit or 0
        #: Once tiling is on offer: the names of the profiled strategies that it is tried with.
        self.tiled_on: frozenset[str] | None = None

    def is_required(self, strategy: Strategy) -> bool:
        return strategy.name in self._required

    def current(self, option: Strategy) -> Strategy:
        """The strategy that an option is a form of, with all that has been learnt about it."""
        return self.strategies.get(option.name, option)

    def is_a_burden(self, strategy: Strategy) -> bool:
        """Whether only a lack of memory would have put it in a plan."""
        is_wanted = self.is_required(strategy) or strategy.for_speed or strategy.is_distributed
        return not is_wanted and strategy.compute_dtype() is None

    def sound(self, choice: Choice) -> bool:
        names = {strategy.name for strategy in choice}
        return conflict(choice, self._traits) is None and not any(broken <= names for broken in self._broken)

    def situation(self, profiled: ProfiledStep | None) -> PlanSituation:
        job, must_replace = self._job, any(s.replaces_optimizer for s in self._constraints.required)
        own_optimizer = job.options.own_optimizer or (job.options.own_rate and not must_replace)
        traits = "double_backward" in self._traits, "phases" in self._traits
        known = job.model, job.device, job.facts, job.state, own_optimizer, profiled
        return PlanSituation(*known, *traits, job.world, self.room)

    def allowed_options(self, strategy: Strategy, level: str, profiled: ProfiledStep | None) -> list[Strategy]:
        """Raises `Unsuitable` if there is none."""
        if found := conflict([strategy], self._traits):
            raise Unsuitable(strategy.name, found.removeprefix(f"{strategy.name} "))
        if (key := (strategy.name, profiled)) not in self._options:
            self._options[key] = [strategy] if strategy.is_fixed else strategy.options(self.situation(profiled))
        if not (offered := self._options[key]):
            raise Unsuitable(strategy.name, "it has no option for this model")
        options = [o for o in offered if self._constraints.allows(o, level, required=self.is_required(strategy))]
        if not options:
            raise Unsuitable(strategy.name, f"it needs fidelity={offered[0].fidelity!r} ({offered[0].describe()})")
        # Each form of tiling takes a profile, so only those that save the most get one.
        return [o for o in options if o.fidelity == options[0].fidelity] if strategy.splits_modules else options

    def forget_options(self) -> None:
        self._options.clear()
        self.revision += 1

    def amend(self, blamed: Sequence[Strategy], error: Exception) -> bool:
        """Gives one of them a form that may avoid the error. False if none has one."""
        for strategy in sorted(blamed, key=lambda s: (not s.for_speed, -s.order * s.for_speed)):
            current = self.strategies.get(strategy.name)
            if amended := current and current.amended_for(error, required=self.is_required(strategy)):
                self.strategies[strategy.name] = amended
                if isinstance(error, Unsuitable):  # Profiles are found by descriptions, and its own may be the same.
                    self.measured = {key: entry for key, entry in self.measured.items() if entry.error is not error}
                self.forget_options()
                return True
        return False

    def reject(self, choice: Choice, error: Exception) -> None:
        """Takes what failed off the offer. Raises if the user demanded it, or if the error is their own."""
        self.revision += 1
        blamed = [s for s in choice if not isinstance(error, Unsuitable) or s.name == error.strategy]
        if self.amend(blamed, error):
            return
        optional = {strategy.name for strategy in blamed} - self._required
        if not optional:
            raise _required_but_unsuitable(error) if isinstance(error, Unsuitable) else error
        self._broken.append(optional)
        if len(optional) == 1:
            self.reasons[min(optional)] = _reason(error)

    def speed_strategies(self, level: str) -> list[SpeedStrategy]:
        optional = (s for s in self.strategies.values() if isinstance(s, SpeedStrategy) and not self.is_required(s))
        return [strategy for strategy in optional if self._constraints.allows(strategy, level, required=False)]

    def drop_speed_strategy(self) -> bool:
        """Gives up one that the user has named, since none may stop a run. Returns whether there was one."""
        named = [s for s in self.strategies.values() if s.for_speed and self.is_required(s) and not s.is_noop]
        for strategy in sorted(named, key=lambda strategy: strategy.order)[-1:]:
            self.reject((strategy,), Unsuitable(strategy.name, "no plan with it fits the budget"))
        return bool(named)

    def offer_last_resorts(self) -> bool:
        """Returns whether that offers anything new."""
        if self.offers_last_resorts or not link.is_accelerator(self._job.device) or not self._last_resorts():
            return False
        self.offers_last_resorts = True
        if self._streaming_makes_room:
            self.measured = {key: entry for key, entry in self.measured.items() if not entry.lacked_room}
        self.revision += 1
        return True

    def offer_tiling(self, beside: Choice) -> bool:
        """On top of that variant. Returns whether that offers anything new."""
        optional = (s for s in self.strategies.values() if s.splits_modules and not self.is_required(s))
        if not any(self.sound((*beside, strategy)) for strategy in optional):
            return False
        self.tiled_on = frozenset(s.name for s in beside if not s.for_speed)
        self.revision += 1
        return True

    def _is_worth_tiling(self, variant: Choice) -> bool:
        others = {s.name for s in variant if not (s.splits_modules or s.for_speed)}
        if not any(s.splits_modules and not self.is_required(s) for s in variant):
            return True
        return others == {name for name in self.tiled_on or () if {name} not in self._broken}

    @cached_property
    def _streaming_makes_room(self) -> bool:
        """For a profile. Beside a large scan, a convolutional net's weights do not count."""
        return self._job.weights.bytes_as_arrived() > _NEGLIGIBLE * (self._limit or 0)

    def _last_resorts(self) -> Choice:
        """The first that has an effect, in its leanest form."""
        found = (s for s in self.strategies.values() if s.fetches_weights and self.sound((s,)))
        leanest = (o for s in found for o in s.options(self.situation(None))[-1:] if not o.is_noop)
        return tuple(itertools.islice(leanest, 1))

    def variants(self, level: str) -> list[Choice]:
        """Each sound choice of profiled strategies, the likely fastest first."""
        rates, axes, names = rates_of(self._job.device), self._axes(level, None), list(self.strategies)
        options = [[*(() if axis.required else [None]), *axis.options] for axis in axes]
        choices = [tuple(option for option in choice if option) for choice in itertools.product(*options)]
        choices = list(filter(self._is_worth_tiling, choices))
        for name in self.added:
            if not any(option.name == name for axis in axes for option in axis.options):
                raise Unsuitable(name, getattr(self.strategies[name], "noop_reason", "") or self.reasons.get(name, ""))
        estimated = tuple(s for s in self._constraints.required if not s.profiled)
        sign = -1 if self.offers_last_resorts and not self._requires_last_resort else 1  # Then the leanest come first.

        def rank(choice: Choice) -> tuple[float, bool, int, list[int]]:
            dtype, places = compute_dtype_of(choice), sorted(sign * names.index(s.name) for s in choice)
            return rates.slowdown(dtype) / rates.rate(dtype), self.is_wasteful(choice), sign * len(choice), places

        if not (sound := [choice for choice in choices if self.sound((*choice, *estimated))]):
            found = conflict((*choices[0], *estimated), self._traits) or "the required strategies fail together"
            raise ValueError(f"{found}. Remove one of them, or leave the choice to the planner.")
        return sorted(sound, key=rank)

    def is_wasteful(self, variant: Choice) -> bool:
        """Whether it keeps 16-bit copies of the weights on a GPU that has no room for training the plain ones."""
        return self._is_crowded and bool(compute_dtype_of(variant)) and not any(s.downcasts_weights for s in variant)

    @cached_property
    def _is_crowded(self) -> bool:
        job, footprints = self._job, self._job.optim.facts().footprints
        needed = sum(8 * parameter.numel() + footprints[parameter].state for parameter in job.optim.trainable())
        return link.is_accelerator(job.device) and needed > job.meter.room

    def space(self, variant: Choice, level: str) -> Space | None:
        profiled = self.measure(variant).profiled
        return None if profiled is None else Space(profiled, variant, self._axes(level, profiled), self.sound)

    def spaces(self, level: str) -> Iterator[Space]:
        """Those that have been profiled so far."""
        return filter(None, (self.space(v, level) for v in self.variants(level) if self.is_measured(v)))

    def _axes(self, level: str, profiled: ProfiledStep | None) -> list[Axis]:
        """The profiled strategies' options without a profiled step, and the others' with one."""
        axes, distributed = list[Axis](), list[Axis]()
        for name, strategy in self.strategies.items():
            required = name in self._required
            if strategy.profiled != (profiled is None) or {name} in self._broken:
                continue
            held_back = (
                name not in self.added
                if strategy.for_speed
                else (strategy.is_last_resort and not self.offers_last_resorts)
                or (strategy.splits_modules and self.tiled_on is None)
            )
            if not required and (held_back or not self._constraints.allows(strategy, level, required=False)):
                continue
            try:
                useful = [o for o in self.allowed_options(strategy, level, profiled) if required or not o.is_noop]
                (distributed if strategy.is_distributed else axes).append(Axis(useful, required or name in self.added))
            except Unsuitable as error:
                if required:
                    raise _required_but_unsuitable(error) from None
                self.reasons[name] = error.reason
        return axes if profiled is None else axes + self._one_of(distributed)

    def _one_of(self, distributed: list[Axis]) -> list[Axis]:
        """Several ranks need one way to work together, and a lone process only one that the user has named."""
        named = [axis for axis in distributed if axis.required]
        if named or self._job.world.size == 1:
            return named
        if options := [option for axis in distributed for option in axis.options]:
            return [Axis(options, True)]
        reasons = "".join(f" {n} {why}." for n, why in self.reasons.items() if self.strategies[n].is_distributed)
        raise NoWayAcrossRanks(f"Several ranks need a way to work together, and none is on offer.{reasons}")

    def is_measured(self, variant: Choice) -> bool:
        return _key(variant) in self.measured or _key(_traced(variant)) in self.measured

    def has_run(self, choice: Choice) -> bool:
        entry = self.measured.get(_key(tuple(strategy for strategy in choice if strategy.profiled)))
        return bool(entry and entry.profiled)

    def is_outdone(self, variant: Choice, variants: Sequence[Choice]) -> bool:
        """Whether it has no profile, and a leaner one of these has had to stream its weights for its own.

        Each profile would stream the whole model, and could not fit where that one does not.
        """
        doubted = set[str]().union(*self._broken)
        aided = (e.strategies for e in self.measured.values() if e.aids and e.profiled)
        aided = (other for other in aided if doubted.isdisjoint(strategy.name for strategy in other))
        offered = (other for other in aided if _key(other) in map(_key, variants))
        return any(_is_leaner(other, variant) for other in offered) and not self.is_measured(variant)

    def has_leaner(self, variant: Choice, variants: Sequence[Choice]) -> bool:
        """Whether one of these saves all that it does and more, and has not failed."""
        leaner = (other for other in variants if _is_leaner(other, variant) and not _is_leaner(variant, other))
        return any(not self.is_measured(other) or self.measure(other).profiled for other in leaner)

    def measure_all(self, level: str, *, on_host: bool = False) -> None:
        """With `on_host`, only a few of the leanest variants, and on the CPU if they do not fit the GPU."""
        revision, variants = self.revision, self.variants(level)
        variants = [v for v in variants if not (on_host and any(s.splits_modules and s.is_side_option for s in v))]
        deadline = time.monotonic() + _HOST_SECONDS
        for variant in sorted(variants, key=len, reverse=True)[:_HOST_PROFILES] if on_host else variants:
            if self.revision != revision or self.is_outdone(variant, variants):
                continue
            if self.measure(variant).profiled is None and on_host:
                ran = self.measure(variant, on_host=True).profiled
                if ran and time.monotonic() > deadline:
                    break
        if self.revision != revision:  # A strategy has turned out not to suit the model.
            self.measure_all(level, on_host=on_host)

    def measure(self, variant: Choice, *, on_host: bool = False) -> Measured:
        key, traced = _key(variant), _traced(variant)
        if key in self.measured and not on_host:
            return self.measured[key]
        if key != _key(traced):
            entry = _derived(variant, self.measure(traced, on_host=on_host))
        else:
            entry = self._profiled(variant, (), on_host)
        self.measured[key] = entry
        if isinstance(entry.error, Unsuitable):
            self.reject(variant, entry.error)
        elif entry.error and not entry.lacked_room and not self.amend(variant, entry.error):
            for strategy in variant:
                self.reasons.setdefault(strategy.name, _reason(entry.error))
        elif entry.profiled and not entry.profiled.finite and entry.profiled.compute_dtype is torch.float16:
            for strategy in variant:
                if strategy.compute_dtype() and not self.is_required(strategy):
                    self.reject(variant, Unsuitable(strategy.name, "the loss is not finite in fp16"))
        return entry

    def _profiled(self, variant: Choice, aids: Choice, on_host: bool) -> Measured:
        entry, limit = Measured(variant, aids=aids), None if on_host else self._limit
        if not on_host and (leaner := next((e for e in self.measured.values() if _rules_out(e, variant)), None)):
            return Measured(variant, error=leaner.error, aids=leaner.aids)
        try:
            entry.profiled = profile(self._passes, (*variant, *aids), limit, on_host=on_host)
        except Exception as error:
            entry.error = released(error)
        _log.debug("profiled %s: %s", (*variant, *aids), summary(entry.error) if entry.error else "done")
        while (
            self.offers_last_resorts
            and entry.lacked_room
            and self._streaming_makes_room
            and not (on_host or aids)
            and (resorts := self._last_resorts())
        ):
            aided = self._profiled(variant, resorts, on_host)
            if not (isinstance(aided.error, Unsuitable) and aided.error.strategy in {s.name for s in resorts}):
                return aided
            self.reject(resorts, aided.error)
        return entry

    def measure_whole(self, profiled: ProfiledStep) -> bool:
        """Profiles every row, once, after an estimate from a few has proved far off."""
        key = next((_key(_traced(e.strategies)) for e in self.measured.values() if e.profiled is profiled), None)
        if key is None or (entry := self.measured[key]).whole or profiled.profile.scale == 1:
            return False
        entry.whole = True
        try:
            again = profile(self._passes, (*entry.strategies, *entry.aids), self._limit, whole=True)
        except Exception as error:
            released(error)
            return False
        if again.profile.scale == 1:  # Those that were derived from the old profile go with it.
            entry.profiled = again
            self.measured = {k: e for k, e in self.measured.items() if e is entry or _key(_traced(e.strategies)) != key}
        return entry.profiled is again


def compute_dtype_of(choice: Choice) -> torch.dtype | None:
    return next(filter(None, (strategy.compute_dtype() for strategy in choice)), None)


def _rules_out(entry: Measured, variant: Choice) -> bool:
    """Whether a leaner variant has lacked room even with its weights streamed, which takes seconds to find out."""
    return bool(entry.aids) and entry.lacked_room and _is_leaner(entry.strategies, variant)


def _is_leaner(variant: Choice, than: Choice) -> bool:
    savers = {repr(strategy) for strategy in than if not strategy.compute_dtype()}
    return any(strategy.downcasts_weights for strategy in variant) and savers <= set(map(repr, variant))


def _derived(variant: Choice, source: Measured) -> Measured:
    """From the profile of the variant's stand-ins."""
    if (profiled := source.profiled) is None:
        return Measured(variant, error=source.error if source.lacked_room else None)
    try:
        for strategy in sorted(variant, key=lambda strategy: strategy.order):
            profiled = strategy.derive_profile(profiled)
    except Unsuitable as error:
        return Measured(variant, error=error)
    return Measured(variant, profiled)


def _reason(error: Exception) -> str:
    return error.reason if isinstance(error, Unsuitable) else f"the step fails under it ({summary(error)})"


def _required_but_unsuitable(error: Unsuitable) -> ValueError:
    return ValueError(
        f"{error.strategy} is required but cannot be used here: {error.reason}. Remove it from strategies=, "
        "and the planner will find another way."
    )


def _traced(variant: Choice) -> Choice:
    return tuple(filter(None, (strategy.profiled_as() for strategy in variant)))


def _key(variant: Choice) -> object:
    return tuple(map(repr, variant))
