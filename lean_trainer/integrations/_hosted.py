"""The engine as another library's trainer, the host, uses it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lean_trainer._core.memory.sizes import parse_budget
from lean_trainer._core.optimizers import parameters_of
from lean_trainer._core.tensors import HOST, SIXTEEN_BITS
from lean_trainer._core.trees import map_leaves
from lean_trainer.engine import Engine, HandWrittenLoop, StepOptions, StepResult, Strategy, WeightCopy

#: The host saves its own optimizer, whole, and these would divide its state or replace it.
_UNAVAILABLE = ("shard_optimizer", "shard_weights", "factored_optimizer", "stateless_optimizer")
#: A model that takes at most this share of the budget goes to the GPU when the host would move it.
_PLACED_SHARE = 0.5
#: In an optimizer's `state_dict`, the fp32 values of the weights that the model has in 16 bits. torch ignores it.
_MASTER_WEIGHTS = "master_weights"


@dataclass(frozen=True)
class Settings:
    """The arguments of the user's one line, as `Engine` takes them."""

    budget: str | int | None
    fidelity: str
    strategies: tuple[str | Strategy, ...]
    exclude: tuple[str, ...]
    quiet: bool

    @classmethod
    def parse(cls, budget: Any, fidelity: str, strategies: Any, exclude: Any, *, quiet: bool) -> "Settings":
        if budget is not None:
            parse_budget(budget, total=1 << 40)
        strategies = (strategies,) if isinstance(strategies, str | Strategy) else tuple(strategies)
        for name in {getattr(strategy, "name", strategy) for strategy in strategies}.intersection(_UNAVAILABLE):
            raise ValueError(
                f"{name} does not work beneath another trainer, whose checkpoints hold its own optimizer, whole. "
                "Leave it out, or use lean_trainer.Trainer."
            )
        exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        return cls(budget, fidelity, strategies, (*exclude, *_UNAVAILABLE), quiet)


class _HostLoop(HandWrittenLoop):
    def __init__(self, attributes: Mapping[str, Any], apart: Iterable[object], total: int | None, quiet: bool) -> None:
        super().__init__(total, quiet=quiet)
        self.options, self.attributes, self._apart = StepOptions(hosted=True), attributes, list(apart)
        #: The walk over a step's state reaches it, so only the passes that count leave anything here.
        self.postponed: list[Callable[[], object]] = []

    def entry_points(self) -> dict[str, Any]:
        return {**super().entry_points(), "trainer": self.attributes, "the log": self.postponed}

    def unreachable(self) -> Iterable[object]:
        return self._apart


class HostedEngine:
    """One model under one budget. Each training run gets an engine, and evaluations use the last.

    The loss may use the host's `attributes`, and changes nothing of what `apart()` gives.
    """

    def __init__(
        self,
        settings: Settings,
        model: nn.Module,
        device: torch.device,
        attributes: Mapping[str, Any],
        apart: Callable[[], Iterable[object]],
    ) -> None:
        self.model, self.device = model, device
        self._settings, self._attributes, self._apart = settings, attributes, apart
        self._block: ExitStack | None = None
        #: Whether the user's loss, or the function of a forward pass, may be running.
        self.in_pass = False
        #: The weights that train and that the model has in 16 bits, and their fp32 values from a checkpoint.
        self._rounded: set[Tensor] = set()
        self._loaded: dict[Tensor, Tensor] = {}
        self._build(functools.partial(torch.optim.SGD, lr=0.0), self._loop_for(None), None)

    def _loop_for(self, steps: int | None) -> _HostLoop:
        return _HostLoop(self._attributes, self._apart(), steps, self._settings.quiet)

    def _build(self, optimizer: Any, loop: _HostLoop, clip_norm: float | None) -> None:
        settings, self.loop = self._settings, loop
        self.engine = Engine(
            self.model,
            optimizer,
            settings.budget,
            clip_norm=clip_norm,
            fidelity=settings.fidelity,
            strategies=settings.strategies,
            exclude=settings.exclude,
            device=self.device,
            loop=loop,
        )

    @property
    def is_open(self) -> bool:
        return self._block is not None

    def has_room_for_model(self) -> bool:
        """Whether it may be on the GPU before there is a plan."""
        meter, tensors = self.engine.session.meter, (*self.model.parameters(), *self.model.buffers())
        return meter.context + sum(tensor.nbytes for tensor in tensors) <= _PLACED_SHARE * meter.budget

    def begin_training(
        self,
        optimizer: Optimizer,
        *,
        steps: int | None,
        accumulate: int,
        clip_norm: float | None,
        gradient_hook: Callable[[], None] | None,
    ) -> None:
        """A `gradient_hook` does the clipping itself."""
        self.close()
        loop = self._loop_for(steps)
        loop.options = replace(loop.options, accumulate=accumulate)
        loop.gradient_hook = gradient_hook and functools.partial(self._show_gradients, gradient_hook)
        self._rounded = {p for p in parameters_of(optimizer) if p.requires_grad and p.dtype in SIXTEEN_BITS}
        self._build(optimizer, loop, None if gradient_hook else clip_norm)
        self.open()
        names = {parameter: name for name, parameter in self.engine.weights.parameters().items()}
        loaded, self._loaded = {names[parameter]: value for parameter, value in self._loaded.items()}, {}
        if loaded:
            self.engine.weights.load(WeightCopy("the checkpoint", False, loaded))

    def _show_gradients(self, hook: Callable[[], None]) -> None:
        self.in_pass = False
        with self.engine.session.calling_hooks():
            self._catch_up()
            hook()

    def open(self) -> None:
        if self._block is None:
            with torch.inference_mode(False), ExitStack() as block:
                block.enter_context(self.engine)
                self._block = block.pop_all()

    def close(self, error: BaseException | None = None) -> None:
        block, self._block = self._block, None
        if block is not None:
            with torch.inference_mode(False):
                block.__exit__(type(error), error, error.__traceback__) if error else block.close()

    @contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
        self.close()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps the model in place between forward passes."""
        with nullcontext() if self.is_open else self.closing():
            self.open()
            yield

    def step(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any]) -> StepResult:
        """One update for the sum of the batches' losses, on all ranks."""
        with self._passes():
            return self.engine.step(loss_fn, *batches)

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        with self._passes(), torch.inference_mode(False):
            return self.engine.run(function, batch)

    @contextmanager
    def _passes(self) -> Iterator[None]:
        self.in_pass = True
        try:
            yield
        finally:
            self.in_pass = False
        self._catch_up()

    def once(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """For what cannot be taken back, such as logging. Called in a pass, it waits until that pass has counted."""
        if self.in_pass:
            self.loop.postponed.append(functools.partial(function, *_detached(args), **_detached(kwargs)))
        else:
            function(*args, **kwargs)

    def _catch_up(self) -> None:
        while self.loop.postponed:
            self.loop.postponed.pop(0)()

    def plain_model(self) -> AbstractContextManager[Any]:
        """For saving and loading weights."""
        return self.engine.unwrapped(HOST) if self.is_open else nullcontext()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state, parameters = optimizer.state_dict(), enumerate(parameters_of(optimizer))
        masters = {index: self.engine.weights.value(p) for index, p in parameters if p in self._rounded}
        return {**state, _MASTER_WEIGHTS: masters} if masters else state

    def load_optimizer_state(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        """Before training begins. torch casts the state to each weight's dtype, and moves it to that weight."""
        self.close()
        parameters = parameters_of(optimizer)
        for parameter in parameters:
            parameter.data = parameter.data.to(HOST)
        optimizer.load_state_dict({key: value for key, value in state.items() if key != _MASTER_WEIGHTS})
        for index, value in state.get(_MASTER_WEIGHTS, {}).items():
            if (parameter := parameters[index]).dtype in SIXTEEN_BITS:
                optimizer.state[parameter].update(state["state"].get(index, {}))
                self._loaded[parameter] = value


def _detached(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, value)


def no_loss(device: torch.device) -> Tensor:
    """For a batch that the user's code has skipped. It gives no weight a gradient."""
    return torch.zeros((), device=device, requires_grad=True)


def refuse_catching_out_of_memory(training_step: Any) -> None:
    """It would skip every batch, since a trial that runs out would seem to fit."""
    code = getattr(inspect.unwrap(training_step), "__code__", None) if training_step else None
    if code and ("OutOfMemoryError" in code.co_names or {"out of memory", "CUDA out of memory"} & set(code.co_consts)):
        raise ValueError(
            "training_step catches running out of memory, which the budget must see. Remove that handler: the step "
            "is then run again in less memory."
        )


class NoGradients(TorchFunctionMode):
    """Around the user's code that the host would run between backward and the update, which are one call here."""

    def __init__(self, where: str, remedy: str) -> None:
        super().__init__()
        self._message = f"{where} reads a gradient, but under a budget there is none at that point. {remedy}"

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.grad.__get__ and isinstance(args[0], nn.Parameter):  # type: ignore[union-attr]
            raise NotImplementedError(self._message)
        return func(*args, **(kwargs or {}))


@contextmanager
def overridden(target: object, **attributes: Any) -> Iterator[None]:
    """Gives one object other attributes for a while."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name) if name not in before else own.update({name: before[name]})


@contextmanager
def without_own_checkpointing(modules: Sequence[nn.Module]) -> Iterator[None]:
    """transformers would recompute every block, and the plan recomputes only as many as it must.

    That setting also switches the key-value cache off, which decides whether packed documents see each other.
    """
    with ExitStack() as stack:
        for module in modules:
            if vars(module).get("gradient_checkpointing") is True:
                stack.enter_context(overridden(module, gradient_checkpointing=False))
                if module.training and getattr(config := vars(module).get("config"), "use_cache", None) is True:
                    stack.enter_context(overridden(config, use_cache=False))
        yield
