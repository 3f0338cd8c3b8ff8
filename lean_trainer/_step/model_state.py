"""The model, the modules beside it, and everything else that a step can change."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from lean_trainer._core.state.reachable import StateTracker, Writes
from lean_trainer._optim import values
from lean_trainer._optim.shards import WEIGHTS, Shards
from lean_trainer._optim.true_weights import TrueWeights
from lean_trainer._optim.weights import Weights
from lean_trainer._step.auxiliary import AuxiliaryModules
from lean_trainer._step.loop import Loop
from lean_trainer._step.runtime import Runtime


class ModelState:
    """`upcast_bytes` gives the room for the fp32 weights that the user's code sees between steps."""

    def __init__(self, model: nn.Module, loop: Loop, runtime: Runtime, upcast_bytes: Callable[[], int]) -> None:
        self.model, device = model, runtime.device
        self.written = Writes(skipped={id(each): each for each in loop.unreachable()})
        self.roots = [model] if loop.loss_module is None else [model, loop.loss_module]
        self.weights = Weights(self.roots, Shards(runtime.world, device, self.written.sharded))
        self.weights.shards.tables[WEIGHTS] = functools.partial(values.read, self.weights)
        self.true_weights = TrueWeights(self.weights, upcast_bytes)
        modules = StateTracker(lambda: dict(zip(("model", "loss"), self.roots, strict=False)), self.written)
        self.reachable = StateTracker(loop.entry_points, self.written, modules)
        self.auxiliary = AuxiliaryModules(self.roots, self.weights, self.true_weights, self.reachable, runtime, loop)

    def models(self) -> nn.ModuleList:
        """The model, and the frozen ones beside it whose weights a plan places."""
        return nn.ModuleList([self.model, *self.weights.companions])

    def named_modules(self) -> dict[str, nn.Module]:
        """Of the model, and of those beside it that the loss calls."""
        names: dict[nn.Module, str] = {}
        for prefix, root in (("", self.model), *((f"<{n}>", m) for n, m in self.auxiliary.admitted.items())):
            names |= {module: name for name, module in root.named_modules(prefix=prefix) if module not in names}
        return {name: module for module, name in names.items()}

    def named_parameters(self) -> dict[Tensor, str]:
        """Those of the `models`."""
        placed, names = set(self.models().modules()), dict[Tensor, str]()
        for prefix, module in self.named_modules().items():
            if module in placed:
                names |= {p: name for name, p in module.named_parameters(prefix, recurse=False) if p not in names}
        return names

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        roots = [*self.roots, *self.auxiliary.candidates().values()]
        modes = {module: module.training for root in roots for module in root.modules()}
        try:
            with self.true_weights.shown():  # An adapter may fold itself into its weight.
                for root in roots:
                    root.eval()
            yield
        finally:
            with self.true_weights.shown():
                for module, training in modes.items():  # Through `train`, where some layers undo what `eval` did.
                    if module.training != training:
                        module.train(training)
                        module.training = training
