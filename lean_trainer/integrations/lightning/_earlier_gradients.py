"""Lightning keeps an update's gradients until after the next `training_step`, and the engine frees them at once.

Code that looks for them gets stand-ins, which it may clear or put back, and may not use.
"""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lean_trainer._core import _torch
from lean_trainer._core.optimizers import parameters_of
from lean_trainer._core.state.holders import origin_of
from lean_trainer.integrations._hosted import overridden

#: What `zero_grad` and its hand-written forms ask of a gradient on their way.
_DESCRIBING = {getattr(Tensor, name).__get__ for name in ("grad_fn", "requires_grad", "device", "dtype", "is_sparse")}
_ALIASING = {Tensor.detach_, Tensor.requires_grad_, Tensor.data.__get__}  # type: ignore[attr-defined]
_GET, _SET, _DELETE = (getattr(Tensor.grad, name) for name in ("__get__", "__set__", "__delete__"))


class _StandIn(Tensor):
    owner: "EarlierGradients"
    weight: Tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)
        stand_ins = list(args[0]) if func is _torch.zero_all else args[:1]
        if func in (Tensor.zero_, _torch.zero_all) or (func is Tensor.fill_ and args[1:] == (0,)):
            for each in stand_ins:
                each.owner.zero(each.weight) if isinstance(each, _StandIn) else each.zero_()
        elif func not in _ALIASING:
            raise NotImplementedError(
                f"{_watches[-1].place if _watches else 'A hook'} uses an earlier batch's gradient, which is not "
                "kept under a budget. Read it in on_before_optimizer_step, and store what you need. To read the "
                "gradient of your own backward(), call zero_grad() before that."
            )
        return args[0]


class EarlierGradients(TorchFunctionMode):
    """As a function mode it would slow every call and rule out `compile`, so parameters get a property instead."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer, self._means = optimizer, ExitStack()
        #: The weights that would have a gradient now in plain Lightning, and those of them for which it would be zero.
        self.weights: set[Tensor] = set()
        self.zeroed: set[Tensor] = set()
        #: The name of the hook that is being watched, if any.
        self.place = ""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET and isinstance(args[1], _StandIn) and args[1].weight is args[0]:
            self.weights.add(args[0])
            return func(args[0], None)
        if func in (_GET, _SET, _DELETE) and args[0] in self.weights and _is_for_the_user():
            if func == _GET:
                return self._zeros_or_newer(args[0]) if args[0] in self.zeroed else self._stand_in(args[0])
            self.weights.discard(args[0])
            self.zeroed.discard(args[0])
        return func(*args, **(kwargs or {}))

    def _stand_in(self, weight: Tensor) -> Tensor:
        with _torch.without_function_modes(), _torch.unobserved():
            stand_in = torch.empty(0, device="meta").as_subclass(_StandIn)
        stand_in.owner, stand_in.weight = self, weight
        return stand_in

    def _zeros_or_newer(self, weight: Tensor) -> Tensor:
        if (grad := _GET(weight)) is not None:
            return grad
        with _torch.without_function_modes(), _torch.unobserved():
            return weight.detach().new_empty_strided(weight.shape, [0] * weight.ndim).zero_()

    def add(self, weights: set[Tensor], *, accumulating: bool) -> None:
        self.weights = self.weights | weights if accumulating else weights
        self.zeroed = self.zeroed - weights if accumulating else set()

    def zero(self, weight: Tensor) -> None:
        self.zeroed.add(weight)
        if weight.grad is not None:
            weight.grad.zero_()

    @contextmanager
    def watching(self, place: str) -> Iterator[None]:
        """An empty `place` suspends the watch."""
        before = self.place
        self._move_to(place)
        try:
            yield
        finally:
            self._move_to(before)

    def _move_to(self, place: str) -> None:
        was_on, self.place = bool(self.place), place
        if not place:
            self._means.close()
        elif not was_on:
            self._means.enter_context(_through_a_property(self))
            if not all(issubclass(kind, nn.Parameter) for kind in set(map(type, self.weights))):
                self._means.enter_context(_torch.beneath_other_modes(self))

    @contextmanager
    def watching_training_step(self) -> Iterator[None]:
        """It may run again, and must then find the same. The gradients that it finds are of this update's batches."""
        before = self.weights, self.zeroed
        with _torch.without_function_modes():
            self.add({each for each in parameters_of(self._optimizer) if each.grad is not None}, accumulating=True)
        try:
            with self.watching("training_step"):
                yield
        finally:
            self.weights, self.zeroed = before

    @contextmanager
    def watching_hooks(self, trainer: pl.Trainer, is_watched: Callable[[str], bool]) -> Iterator[None]:
        """Lightning's profiler is the one thing that is around each hook of the module and of its callbacks."""
        profiler = trainer.profiler  # type: ignore[attr-defined]
        profile = profiler.profile

        @contextmanager
        def around(action: str) -> Iterator[Any]:
            hook, is_users = action.rpartition(".")[2], action.startswith(("[Lightning", "[Callback]"))
            with profile(action) as name, self.watching(hook if is_users and is_watched(hook) else ""):
                yield name

        try:
            with overridden(profiler, profile=around):
                yield
        finally:
            self.add(set(), accumulating=False)


#: Several trainers may run at once, each in its own thread.
_watches: list[EarlierGradients] = []
_lock = threading.Lock()


def _access(func: Callable[..., Any], weight: Tensor, *value: Any) -> Any:
    owners = (each.owner for each in value if isinstance(each, _StandIn))
    watch = next(owners, None) or next((each for each in tuple(_watches) if weight in each.weights), None)
    return watch.__torch_function__(func, (), (weight, *value)) if watch else func(weight, *value)


_WATCHED_GRAD = property(*(functools.partial(_access, func) for func in (_GET, _SET, _DELETE)))  # type: ignore[arg-type]


@contextmanager
def _through_a_property(watch: EarlierGradients) -> Iterator[None]:
    with _lock:
        _watches.append(watch)
        nn.Parameter.grad = _WATCHED_GRAD  # type: ignore[assignment]
    try:
        yield
    finally:
        with _lock:
            _watches.remove(watch)
            if not _watches:
                del nn.Parameter.grad


def _is_for_the_user() -> bool:
    """A hook may call this package, as to save a checkpoint, or have torch trace or convert the model."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(f for f in frames if f.f_globals is not globals() and f.f_code.co_name != "__torch_function__")
    is_ours = origin_of(caller.f_globals.get("__name__")) == "ours"
    return not (is_ours or _torch.describes_an_input(caller) or _torch.is_converting_a_module())
