"""What running the user's step has shown about it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lean_trainer._step.losses.weighting import Weighting


@dataclass
class CompileCache:
    """Belongs to the `compile` strategy, and outlives its plans."""

    #: The modules that are worth compiling, each with its kind, and the code that has been compiled for them.
    regions: Mapping[str, Hashable] = field(default_factory=dict)
    #: Those that a pass calls once under `no_grad`. One that generates is called at many lengths, and is left alone.
    without_grad: frozenset[str] = frozenset()
    compiled: dict[Hashable, Any] = field(default_factory=dict)
    #: The code for each kind of tile, or None if it cannot be compiled.
    tiles: dict[Hashable, Any] = field(default_factory=dict)
    #: The real steps that have had to compile a tile, and whether new ones have kept coming.
    tile_steps: int = 0
    tiles_vary: bool = False
    #: A real step has had to compile.
    recompiled: bool = False


@dataclass
class StepFacts:
    double_backward: bool = False
    #: Whether the step uses a kernel that is compiled for each shape, and whether the batches vary in shape.
    compiles_by_shape: bool = False
    uneven: bool = False
    #: The planned batch's sizes along the axes that vary.
    lengths: frozenset[int] = frozenset()
    #: Why two passes from the same restored state may differ. It is empty if they do not, and None until that is known.
    hidden_state: str | None = None
    #: Whether the model's layers give the same loss without the generation cache that its forward pass makes.
    spares_cache: bool = False
    #: The forms of batch that have been shown to split, and the places that each microbatch may write one value to.
    split_forms: frozenset[Hashable] = frozenset()
    split_writes: frozenset[str] = frozenset()
    #: Each pass gets its own copy of the batch, since it may write to it.
    copies_batch: bool = False
    #: Whether a hook or a custom function writes to a weight in the backward pass.
    writes_in_backward: bool = False
    #: Frozen 16-bit weights cannot meet trainable ones in fp32 unless they are upcast too.
    upcast_frozen: bool = False
    #: For each parameter, the position of its gradient in the backward pass.
    arrival: dict[Tensor, int] = field(default_factory=dict)
    weighting: Weighting | None = None
    min_microbatch_rows: int = 1
    #: A gradient has been non-finite under a finite loss, so it must be measured before it is used.
    nonfinite_gradients: bool = False
    #: The passes of a step can be weighted only by a host that waits for their counts.
    reads_counts: bool = False
    #: The terms of the loss have had counts that are out of proportion, so each needs a weight of its own.
    uneven_terms: bool = False
    #: Whether the first batch's pass draws random numbers, and whether its loss is finite.
    random: bool = False
    finite: bool = False
    #: A gradient arrives more than once in a backward pass, so it cannot leave for another rank before the end.
    gradients_in_parts: bool = False
    #: What a pass's loss has been a mean over, on average.
    pass_weight: float = 0.0
    compilation: CompileCache = field(default_factory=CompileCache)
