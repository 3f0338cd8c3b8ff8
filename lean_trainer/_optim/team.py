"""Several optimizers as one, so that one plan places all of their state."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class Team(Optimizer):
    """Shows its members' groups and state as its own, and steps the one that is `active`, or else all."""

    def __init__(self, members: Mapping[str, Optimizer]) -> None:
        self.members = dict(members)
        self.active: str | None = None
        self._view = _States(list(members.values()))
        owners: dict[Tensor, str] = {}
        for name, member in members.items():
            for parameter in (parameter for group in member.param_groups for parameter in group["params"]):
                if owners.setdefault(parameter, name) != name:
                    raise ValueError(
                        f"The optimizers {owners[parameter]!r} and {name!r} share a parameter. Give it to one of them."
                    )

    @staticmethod
    def is_spec(value: object) -> bool:
        items = value.items() if isinstance(value, Mapping) else ()
        return bool(items) and all(isinstance(name, str) and isinstance(member, Optimizer) for name, member in items)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members.values() for group in member.param_groups]

    @property
    def state(self) -> "_States":  # type: ignore[override]
        """Another object after a member's `load_state_dict`, as an optimizer's own is."""
        if any(member.state is not state for member, state in zip(self._view.members, self._view.states, strict=True)):
            self._view = _States(self._view.members)
        return self._view

    def resting(self) -> list[Tensor]:
        others = (member for name, member in self.members.items() if name != self.active)
        return [parameter for member in others for group in member.param_groups for parameter in group["params"]]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for name, member in self.members.items():
            if self.active in (None, name):
                member.step()


def members_of(optimizer: Optimizer) -> dict[str | None, Optimizer]:
    """By name. A lone optimizer's is None."""
    return dict(optimizer.members.items()) if isinstance(optimizer, Team) else {None: optimizer}


class _States(MutableMapping[Tensor, Any]):
    def __init__(self, members: list[Optimizer]) -> None:
        self.members, self.states = members, [member.state for member in members]
        self._homes: dict[Tensor, Any] = {}

    def _home(self, parameter: Tensor) -> Any:
        if parameter not in self._homes:
            self._homes = {p: m.state for m in self.members for group in m.param_groups for p in group["params"]}
        return self._homes[parameter]

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._home(parameter).get(parameter, default)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._home(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._home(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._home(parameter)[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (key for state in self.states for key in state if isinstance(key, Tensor))

    def __len__(self) -> int:
        return sum(1 for _ in self)
