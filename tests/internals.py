"""Every private name that a test imports or patches, so that moving or renaming one changes only this file."""

# ruff: noqa: F401
from lean_trainer._core import _torch
from lean_trainer._core.encoding.tensor_file import Source, TensorFile, can_store, write_tensors
from lean_trainer._core.memory import cuda, host
from lean_trainer._core.memory.cpu import CpuMeter
from lean_trainer._core.memory.cuda import driver_bytes
from lean_trainer._core.memory.host import _pool
from lean_trainer._core.memory.link import Readback
from lean_trainer._core.memory.meter import Reading
from lean_trainer._core.memory.sizes import format_bytes
from lean_trainer._core.state.holders import is_private_queue
from lean_trainer._core.state.reachable import ReachableState, StateTracker, Writes
from lean_trainer._core.state.snapshot import Snapshot, replaying
from lean_trainer._core.trees import Size
from lean_trainer._core.world import World
from lean_trainer._distributed.joining import world_on
from lean_trainer._distributed.strays import strays
from lean_trainer._optim import cpu_adam, packing
from lean_trainer._optim.fused import FusedAdam
from lean_trainer._optim.normalized import Normalized
from lean_trainer._optim.shards import Shards
from lean_trainer._optim.weights import Weights, join, split
from lean_trainer._planner import planner, records
from lean_trainer._planner.costs import time_model
from lean_trainer._planner.plan import Plan
from lean_trainer._planner.plan_search import PlanSearch
from lean_trainer._planner.strategy import FIDELITIES, BuiltInStrategy, registered
from lean_trainer._planner.trials import Lap, _learn_pace
from lean_trainer._recipes import labels, schema, targets, texts
from lean_trainer._recipes.cli import main
from lean_trainer._recipes.loading import load
from lean_trainer._recipes.run_folder import as_yaml
from lean_trainer._report.data import Block, Rank
from lean_trainer._report.report import similar_runs
from lean_trainer._step.facts import StepFacts
from lean_trainer._step.losses.weighting import MEAN, Weighting
from lean_trainer._step.prefetch import BatchPrefetcher
from lean_trainer._step.weight_stream import HostSource, WeightStream
from lean_trainer.engine.plan_cache import CachedPlan, PlanCache
from lean_trainer.strategies.compilation.compiler import _compilations
from lean_trainer.strategies.compilation.graph_runner import StaticInputs
from lean_trainer.strategies.offload_activations import ActivationOffloader, _Arena
from lean_trainer.strategies.precision import native_dtype
from lean_trainer.trainer.data.loader_state import generators_of
from lean_trainer.trainer.data.sharding import sharded_loader
from lean_trainer.trainer.named_optimizers import catalog

# Targets for `monkeypatch.setattr`.
INDUCTOR = "lean_trainer._core._torch.inductor"
KEEP_BUSY = "lean_trainer._core._torch.keep_busy"
UNOWNED = "lean_trainer._core._torch.unowned"
SAFE_OPEN = "lean_trainer._core.encoding.tensor_file.safe_open"
HAS_COMPILER = "lean_trainer._core.kernels.has_compiler"
CPU_UPDATE_BUFFERED = "lean_trainer._optim.cpu_adam._BUFFERED_ELEMENTS"
CPU_UPDATE_NOTABLE = "lean_trainer.strategies.optimizer_memory._NOTABLE"
CPU_UPDATE_RATE = "lean_trainer.strategies.optimizer_memory.cpu_update_rate"
KERNELS_USABLE = "lean_trainer._core.kernels.usable"
CPU_METER_COUNT = "lean_trainer._core.memory.cpu.CpuMeter._count"
DRIVER_BYTES = "lean_trainer._core.memory.cuda.driver_bytes"
HOST_ROOT = "lean_trainer._core.memory.host._ROOT"
HOST_LOCK = "lean_trainer._core.memory.host._lock"
HOST_SYNCHRONIZE = "lean_trainer._core.memory.host._synchronize"
FEWEST_SHARDED = "lean_trainer._step.sharding._FEWEST_ELEMENTS"
HOST_MEMORY = "lean_trainer._core.memory.host.host_memory"
LOCKED_BYTES = "lean_trainer._core.memory.host.locked_bytes"
READBACK_WAIT = "lean_trainer._core.memory.link.Readback.wait"
IS_ACCELERATOR = "lean_trainer._core.memory.link.is_accelerator"
OFFLOADED_SHARE = "lean_trainer.strategies.offload_activations._SHARE"
OFFLOADER_GET = "lean_trainer.strategies.offload_activations.ActivationOffloader._get"
SLOW_TO_CONVERT = "lean_trainer._planner.pruning._SLOW_TO_CONVERT"
SLOW_TO_PROFILE = "lean_trainer._planner.pruning._SLOW_TO_PROFILE"
STATUS_DELAY = "lean_trainer._core.status._DELAY"
STATUS_REFRESH = "lean_trainer._core.status._REFRESH", "lean_trainer._core.status._BETWEEN_LINES"
ADAM_KERNEL = "lean_trainer._optim.adam_kernel"
FUSED_ADAM_LAUNCHES = "lean_trainer._optim.fused.FusedAdam._launches"
TIME_TRIAL = "lean_trainer._planner.autotuner.time_trial"
PLAN_COST_SECONDS = "lean_trainer._planner.costs.cost.PlanCost.seconds"
FEWEST_FLOPS = "lean_trainer._planner.costs.heavy_ops._FEWEST_FLOPS"
DEVICE_RATES_SLOWDOWN = "lean_trainer._planner.costs.time_model.DeviceRates.slowdown"
TIME_MODEL_CPU = "lean_trainer._planner.costs.time_model._CPU"
PLAN_SEARCH_FASTEST = "lean_trainer._planner.plan_search.PlanSearch.fastest"
ACCOUNT_FOR = "lean_trainer._planner.planner.account_for"
SEARCH_SPACE_RATES = "lean_trainer._planner.search_space.rates_of"
LEARN_PACE = "lean_trainer._planner.trials._learn_pace"
LONG_STEP = "lean_trainer._planner.trials.LONG_STEP"
TIMED_RUN = "lean_trainer._planner.trials._timed_run"
WARM_UP = "lean_trainer._planner.trials._warm_up"
FILES_BLOCK = "lean_trainer._recipes.files._BLOCK"
PRETRAINED_LOAD = "lean_trainer._recipes.pretrained.load"
LONGEST_ROW = "lean_trainer._recipes.tables.LONGEST_ROW"
TEXTS_CHUNK = "lean_trainer._recipes.texts._CHUNK"
GPU_SHARE = "lean_trainer.engine.weight_copy._GPU_SHARE"
COMPILE_EXPECTED_GAIN = "lean_trainer.strategies.Compile.expected_gain"
COMPILE_SETUP_SECONDS = "lean_trainer.strategies.Compile.setup_seconds"
CUDA_GRAPH_COULD_HELP = "lean_trainer.strategies.CudaGraph.could_help"
CUDA_GRAPH_SETUP_SECONDS = "lean_trainer.strategies.CudaGraph.setup_seconds"
GRAPH_RUNNER_CAPTURE = "lean_trainer.strategies.compilation.graph_runner._capture"
LARGEST_CHUNK = "lean_trainer.strategies.offload_activations._LARGEST_CHUNK"
