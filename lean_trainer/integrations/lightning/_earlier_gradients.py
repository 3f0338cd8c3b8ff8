"""Lightning keeps an update's gradients until after the next `training_step`, and the engine frees them at once.

Code that looks for them gets stand-ins, which it may clear and may not use.
"""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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

#: The hooks that Lightning calls while it has them.
HOOKS = ("on_train_batch_end", "on_train_batch_start", "on_before_zero_grad")
#: What `zero_grad` and its hand-written forms ask of a gradient on their way.
_DESCRIBING = {getattr(Tensor, name).__get__ for name in ("grad_fn", "requires_grad", "device", "dtype", "is_sparse")}
_ALIASING = {Tensor.detach_, Tensor.requires_grad_, Tensor.data.__get__}  # type: ignore[attr-defined]
_GET, _SET, _DELETE = (getattr(Tensor.grad, name) for name in ("__get__", "__set__", "__delete__"))


class _StandIn(Tensor):
    on_zero: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)
        if func in (Tensor.zero_, _torch.zero_all):
            for each in [args[0]] if isinstance(args[0], _StandIn) else args[0]:
                each.on_zero()
        elif func not in _ALIASING:
            raise NotImplementedError(
                f"training_step, or one of {', '.join(HOOKS)}, uses an earlier batch's gradient, which is not kept "
                "under a budget. Read it in on_before_optimizer_step, and store what you need. To read the gradient "
                "of your own backward(), call zero_grad() before that."
            )
        return args[0]


class _EarlierGradients(TorchFunctionMode):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        with _torch.without_function_modes():
            self.uncleared = {parameter for parameter in parameters_of(optimizer) if parameter.requires_grad}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET and _is_for_the_user():
            self.uncleared.discard(args[0])
        elif func == _GET and args[0] in self.uncleared and _is_for_the_user():
            with _torch.without_function_modes(), _torch.unobserved():
                stand_in = torch.empty(0, device="meta").as_subclass(_StandIn)
            stand_in.on_zero = functools.partial(self._zero, args[0])
            return stand_in
        return func(*args, **(kwargs or {}))

    def _zero(self, parameter: Tensor) -> None:
        self.uncleared.discard(parameter)
        if parameter.grad is not None:
            parameter.grad.zero_()


#: Several trainers may run at once, each in its own thread.
_watches: list[_EarlierGradients] = []
_lock = threading.Lock()


def _access(func: Callable[..., Any], *args: Any) -> Any:
    watch = next((each for each in tuple(_watches) if args[0] in each.uncleared), None)
    return watch.__torch_function__(func, (), args) if watch else func(*args)


@contextmanager
def _through_a_property(watch: _EarlierGradients) -> Iterator[None]:
    with _lock:
        _watches.append(watch)
        accessors = (functools.partial(_access, func) for func in (_GET, _SET, _DELETE))
        nn.Parameter.grad = property(*accessors)  # type: ignore[assignment, arg-type]
    try:
        yield
    finally:
        with _lock:
            _watches.remove(watch)
            if not _watches:
                del nn.Parameter.grad


def watching_gradients(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """A function mode slows every call and rules out `compile`, so it is only for tensors that are no `Parameter`."""
    watch = _EarlierGradients(optimizer)
    has_others = any(not issubclass(type(tensor), nn.Parameter) for tensor in watch.uncleared)
    return watch if has_others else _through_a_property(watch)


def _is_for_the_user() -> bool:
    """A hook may call this package, as to save a checkpoint, and the compiler looks at each weight's gradient."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(f for f in frames if f.f_globals is not globals() and f.f_code.co_name != "__torch_function__")
    is_ours = origin_of(caller.f_globals.get("__name__")) == "ours"
    return not (is_ours or _torch.describes_an_input(caller) or _torch.is_converting_a_module())


def watching_hooks(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """Lightning's profiler is the one thing that is around each hook of the module and of its callbacks."""
    profiler = trainer.profiler  # type: ignore[attr-defined]
    profile = profiler.profile

    @contextmanager
    def around(action: str) -> Iterator[Any]:
        is_watched = action.endswith(HOOKS) and not action.startswith("[Strategy]")
        with profile(action) as name, watching_gradients(trainer.optimizers[0]) if is_watched else nullcontext():
            yield name

    return overridden(profiler, profile=around)
