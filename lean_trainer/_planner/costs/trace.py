"""The record of one forward and backward pass: its operators, allocations, saved tensors and module calls."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

#: A file's name, and a line's number.
Line = tuple[str, int]
NEVER = 1 << 60


class Source(NamedTuple):
    """What a tensor is a copy of. An input is what the pass was given or found, and is no weight."""

    kind: Literal["weight", "input", "activation"]
    name: str = ""
    #: Tells apart those of one name.
    key: int = 0


@dataclass
class Allocation:
    size: int
    #: Whether it grows with the rows of the batch.
    scales: bool
    born: int
    #: When the code lets go of it, autograd aside.
    freed: int = NEVER
    last_read: int = 0
    kept: bool = False
    #: Whether compiled code would make it too, since a heavy operator reads it.
    essential: bool = False
    #: The allocations that a light operator has made it from. None if compiled code would not make it a second time.
    made_from: tuple[int, ...] | None = None
    #: What it is a copy of, and whether that is a 16-bit copy of something wider.
    source: Source | None = None
    downcast: bool = False
    #: Whether it becomes a parameter's gradient.
    gradient: bool = False
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    #: The line that made it, and the user's own line that led there if that is in a library.
    lines: tuple[Line, ...] = ()


@dataclass
class Save:
    allocation: int
    packed: int
    unpacked: int = NEVER
    released: int = NEVER
    #: Whether compiled code lets the tensor go, and makes it again when it is needed.
    remade: bool = False


class Overwrite(NamedTuple):
    """A write to a saved tensor that autograd does not notice. It has a tick if an operator makes it."""

    save: Save
    tick: int


@dataclass
class SavedWeight:
    """If it is offloaded, the backward pass holds a copy of it between these ticks."""

    size: int
    unpacked: int = NEVER
    released: int = NEVER


@dataclass
class Op:
    flops: float = 0
    dtype: torch.dtype | None = None
    fixed_bytes: int = 0
    scaled_bytes: int = 0
    launches: float = 0
    #: None for what runs no kernel of its own.
    kind: Hashable = None
    heavy: bool = False
    cast: bool = False
    waits: bool = False
    #: Whether it is an attention whose result a recomputed block can keep.
    attention: bool = False


@dataclass
class Call:
    """One call of a module's `forward`."""

    name: str
    module: nn.Module
    start: int
    inputs: list[int]
    end: int = NEVER
    children: list["Call"] = field(default_factory=list)
    #: Whether it took or returned a lazy tensor, whose work is done elsewhere.
    lazy: bool = False
    #: Whether it runs in tiles. The calls inside it are then not recorded.
    tiled: bool = False
    #: Whether it returned one number with a gradient, such as a loss.
    scalar: bool = False
    #: Whether it ran under `no_grad`, as a teacher does.
    without_grad: bool = False


@dataclass
class Trace:
    """Times are ticks: indices into `ops`."""

    root: Call
    ops: list[Op] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    saved_weights: list[SavedWeight] = field(default_factory=list)
    arrivals: dict[Tensor, int] = field(default_factory=dict)
    backward_start: int = NEVER
    #: Modules that the model's own checkpointing calls again.
    rerun: set[str] = field(default_factory=set)
    cudnn_attention: bool = False
    root_is_called: bool = False
    #: The first and the last tick of each call that is compiled.
    compiled: list[tuple[int, int]] = field(default_factory=list)
    #: Whether the pass ran under `tiling`.
    tiled: bool = False
    #: Whether the model let hooks see what it saves.
    hooked: bool = True
    overwritten: list[Overwrite] = field(default_factory=list)

    def overwrites_in(self, start: int, end: int) -> list[Overwrite]:
        """Of what is saved between these ticks."""
        return [overwrite for overwrite in self.overwritten if start < overwrite.save.packed <= end]

    def can_recompute(self, start: int, end: int) -> bool:
        """A second pass between these ticks stops at its last save, and so repeats only the writes before that."""
        if not (overwrites := self.overwrites_in(start, end)):
            return True
        stop = max(save.packed for save in self.saves if save.packed <= end)
        return all(start < self.allocations[save.allocation].born and tick < stop for save, tick in overwrites)

    def scaled_input_bytes(self, call: Call) -> int:
        return sum(self.allocations[at].size for at in call.inputs if self.allocations[at].scales)
