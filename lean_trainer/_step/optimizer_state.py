"""The optimizer, and any that replaces it."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer._core.errors import warn
from lean_trainer._core.optimizers import MultiOptimizer, departs_from_adam, layers, parameters_of, step_additions
from lean_trainer._optim import probe
from lean_trainer._optim.gradients import LossScale
from lean_trainer._step.model_state import ModelState
from lean_trainer._step.runtime import Runtime

Replacement = Callable[[Optimizer], Optimizer]


class OptimizerState:
    def __init__(self, build: Callable[[], Any], state: ModelState, runtime: Runtime) -> None:
        self.updates = 0
        self.loss_scale: LossScale | None = None
        #: Every parameter that has been planned for an update.
        self.trained: set[Tensor] = set()
        #: State that stays in its checkpoint until a plan says where it goes, and in what format.
        self.unread: dict[Tensor, tuple[Optimizer, Callable[[], dict[str, Any]]]] = {}
        #: Whether this rank has only its rows of some state.
        self.sharded = False
        self._build, self._state, self._runtime = build, state, runtime
        self._known_parameters: set[Tensor] = set()
        self._optimizers: dict[Replacement | None, Optimizer] = {}
        self._facts: dict[Replacement | None, probe.OptimizerFacts] = {}

    def built(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    @property
    def replaced(self) -> bool:
        """Whether another optimizer has state in the place of the user's."""
        return any(optimizer.state for optimizer in self.built()[1:])

    def get(self, replacement: Replacement | None = None) -> Optimizer:
        """Built on first use, when a subclass is ready and lazy layers have their shapes."""
        if replacement not in self._optimizers:
            built = replacement(self.get()) if replacement else self._build()
            built = MultiOptimizer(built) if MultiOptimizer.is_spec(built) else built  # type: ignore[arg-type]
            if not isinstance(built, Optimizer):
                raise TypeError(
                    "Expected a torch.optim.Optimizer, or a mapping of names to several, from optimizer= or "
                    f"configure_optimizer, got {built!r}."
                )
            self._optimizers[replacement] = built
            self._state.written.skipped |= {id(layer): layer for layer in (built, *layers(built))}
            self._known_parameters = set(self._state.model.parameters())
        return self._optimizers[replacement]

    def facts(self, replacement: Replacement | None = None) -> probe.OptimizerFacts:
        optimizer, known, weights = self.get(replacement), self._facts.get(replacement), self._state.weights
        if (
            known is None
            or known.additions != step_additions(optimizer)
            or (known.plain_adam and departs_from_adam(optimizer))
            or not all(parameter in known.footprints for parameter in parameters_of(optimizer))
        ):
            weights.include(parameters_of(optimizer))
            sparse = {m.weight for m in weights.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
            with self._runtime.meter.measure(None):
                self._facts[replacement] = probe.measure(optimizer, self._runtime.device, sparse)
        return self._facts[replacement]

    def forget_facts(self) -> None:
        """When parameters have changed their shapes."""
        self._facts.clear()

    def has_state(self) -> bool:
        return any(layer.state for optimizer in self.built() for layer in layers(optimizer))

    def trainable(self) -> list[Tensor]:
        """The parameters that are updated, in the optimizer's order."""
        return [parameter for parameter in parameters_of(self.get()) if parameter.requires_grad]

    def adopt_new_parameters(self, *, may_rebuild: bool, may_extend: bool) -> None:
        """Handles layers that were added to the model after the optimizer was built."""
        new = [p for p in self._state.model.parameters() if p not in self._known_parameters and p.is_floating_point()]
        if not (new and self._optimizers):
            return
        self._known_parameters.update(new)
        if may_rebuild and not self.updates:
            self._optimizers.clear()
            self._facts.clear()
            self._state.weights.include(())
        elif may_extend:
            self.get().add_param_group({**self.get().param_groups[0], "params": new})
        elif not {p for p in new if p.requires_grad} <= set(parameters_of(self.get())):
            warn("The model has new parameters that your optimizer lacks. They will not train.")

    def arriving_state(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Reads what is `unread` into the optimizer, a parameter at a time."""
        for parameter, (optimizer, read) in list(self.unread.items()):
            state = optimizer.state[parameter] = read()
            del self.unread[parameter]
            yield parameter, state
