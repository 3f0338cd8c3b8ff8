"""Where in a step's state something is, and what is known to change there."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lean_trainer import _torch
from lean_trainer._reach.holders import ATTRIBUTES, ITEMS


@dataclass
class Writes:
    """What passes have been seen to change, among the things that are too large to copy on suspicion."""

    #: Tensors and arrays, by id.
    values: "weakref.WeakValueDictionary[int, Any]" = field(default_factory=weakref.WeakValueDictionary)
    #: By its name, whether the tensor or array in a place is written to. It may be a new one in each epoch.
    places: dict[str, bool] = field(default_factory=dict)
    generators: dict[int, Any] = field(default_factory=dict)
    #: The ids of long containers that change, and of those whose items change.
    containers: set[int] = field(default_factory=set)
    nested: set[int] = field(default_factory=set)
    #: Trials keep large arrays read-only, until that has failed and they must be copied to see which one changes.
    locks_arrays: bool = True
    #: The ids of the weights whose memory the user's own tensors share, so that it must stay as it is.
    aliased: set[int] = field(default_factory=set)
    #: What is never walked, by id: the optimizers, whose state is the update's business.
    skipped: dict[int, Any] = field(default_factory=dict)

    @property
    def revision(self) -> tuple[int, int]:
        """Changes whenever a walk would go elsewhere."""
        return len(self.nested), len(self.skipped)

    def __contains__(self, value: object) -> bool:
        return id(value) in self.values

    def pins(self, parameter: object) -> bool:
        """Whether a plan must leave it in its format and its place."""
        return parameter in self or id(parameter) in self.aliased

    def add(self, values: Iterable[Any]) -> None:
        self.values.update({id(value): value for value in values})


class Place(NamedTuple):
    """The way from a root to an object."""

    parent: "Place | None"
    key: Any
    role: str = ATTRIBUTES
    #: Whether it lies in a metric, or among the running statistics of a norm. Both are made to add up over calls.
    adds_up: bool = False
    #: The bytes up to which a tensor here is copied on suspicion.
    allowance: int = 0

    def __str__(self) -> str:
        steps: list[str] = []
        place: Place | None = self
        while place is not None:
            named = place.role != ITEMS or (place.parent and place.parent.key in _torch.MODULE_REGISTRIES)
            if place.key not in _torch.MODULE_REGISTRIES and place.key not in ("type", "function"):
                steps.append(f".{place.key}" if named else f"[{place.key!r}]")
            place = place.parent
        return "".join(reversed(steps))[1:]


class Held(NamedTuple):
    """A holder of the object at `place`, with a copy of what it held."""

    holder: Any
    contents: Any
    role: str
    place: Place
