"""The memory strategies, and what it takes to write one."""

from lean_trainer._costs.cost import Cost
from lean_trainer.strategies._registry import register
from lean_trainer.strategies.autocast import Autocast
from lean_trainer.strategies.base import Setup, Situation, Strategy
from lean_trainer.strategies.channels_last import ChannelsLast
from lean_trainer.strategies.checkpointing import Checkpointing
from lean_trainer.strategies.chunked_loss import ChunkedLoss
from lean_trainer.strategies.compile import Compile
from lean_trainer.strategies.cuda_graph import CudaGraph
from lean_trainer.strategies.ddp import DDP
from lean_trainer.strategies.half import Half
from lean_trainer.strategies.ladder import FactoredOptimizer, StatelessOptimizer
from lean_trainer.strategies.microbatch import Microbatch
from lean_trainer.strategies.offload_activations import OffloadActivations
from lean_trainer.strategies.offload_optimizer import OffloadOptimizer
from lean_trainer.strategies.offload_weights import OffloadWeights
from lean_trainer.strategies.shard_optimizer import ShardOptimizer
from lean_trainer.strategies.shard_weights import ShardWeights
from lean_trainer.strategies.state_8bit import State8Bit
from lean_trainer.strategies.step_in_backward import StepInBackward

__all__ = [
    "DDP",
    "Autocast",
    "ChannelsLast",
    "Checkpointing",
    "ChunkedLoss",
    "Compile",
    "Cost",
    "CudaGraph",
    "FactoredOptimizer",
    "Half",
    "Microbatch",
    "OffloadActivations",
    "OffloadOptimizer",
    "OffloadWeights",
    "Setup",
    "ShardOptimizer",
    "ShardWeights",
    "Situation",
    "State8Bit",
    "StatelessOptimizer",
    "StepInBackward",
    "Strategy",
    "register",
]
