"""Every private name of torch that the package uses."""

import copy
import inspect
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.data import DataLoader, dataloader

from lean_trainer._core.stance import eager

function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
without_function_modes = torch._C.DisableTorchFunction
#: Runs functions past the `__torch_function__` of tensor subclasses.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
#: As a subclass's `__torch_function__`, it leaves the subclass only its `__torch_dispatch__`.
no_torch_function: Any = torch._C._disabled_torch_function_impl
dispatch_modes: Callable[[], list[Any]] = _get_current_dispatch_mode_stack
attention_kernels = torch.nn.attention._cur_sdpa_kernel_backends
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


class DispatchMode(TorchDispatchMode):
    """Compiled code that first runs under a mode would never be compiled again, and with `fullgraph` it would fail."""

    def __enter__(self) -> Any:
        eager.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        try:
            super().__exit__(*error)
        finally:
            eager.__exit__()


def unobserved() -> AbstractContextManager[Any]:
    """Runs operators past every dispatch mode."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


@contextmanager
def beneath_other_modes(mode: Any) -> Iterator[None]:
    """Enters a function mode that others may be entered and left around in any order. The default device is lower."""

    def restack(modes: list[Any]) -> None:
        for _ in function_modes():
            torch.overrides._pop_mode()
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        for each in sorted(modes, key=lambda each: each is not default_device):
            torch.overrides._push_mode(each)

    restack([mode, *function_modes()])
    try:
        yield
    finally:
        restack([each for each in function_modes() if each is not mode])


ORDINARY = (Tensor, nn.Parameter)
#: A tensor's hooks: those that are handed its gradient, and those that run once that has been accumulated.
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
has_storage = torch._C._has_storage
base_of_view: Callable[[Tensor], Tensor | None] = attrgetter("_base")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
#: One generator can appear as several Python objects.
generator_id: Callable[[torch.Generator], int] = attrgetter("_cdata")
add_to_all = torch._foreach_add_
copy_all = torch._foreach_copy_
lerp_all = torch._foreach_lerp_
multiply_all = torch._foreach_mul_
zero_all = torch._foreach_zero_


def refused_operator(error: BaseException) -> str | None:
    """The name of the higher-order operator, if the error is that one has met a dispatch mode."""
    found = re.search(r"no rule registered for (?:HigherOrderOperator|HOP) (\w+) and mode", str(error))
    return found[1] if found else None


def describes_an_input(frame: FrameType) -> bool:
    """Whether it is a tracer's look at an input's gradient, which it takes even if the code has no use for it."""
    return frame.f_code.co_name in ("safe_grad", "safe_has_grad")


def is_converting_a_module() -> bool:
    """Whether the caller runs inside `Module.to`, `float` or the like."""
    return any(frame.f_code is nn.Module._apply.__code__ for frame, _ in traceback.walk_stack(inspect.currentframe()))


def norms(tensors: list[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, 2.0, dtype=dtype)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def version_counter(tensor: Tensor) -> Tensor:
    """An empty tensor whose version is always the same as this one's."""
    with unobserved():
        alias = tensor.detach()
        if not tensor.is_inference():
            alias.data = alias.new_empty(0)
        return alias


def wrapper(kind: type[Tensor], shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
    """An instance of a subclass that has no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, strides=stride, dtype=dtype, device=device)


def saved_tensor_hooks() -> Any:
    """The pair that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def tensor_hooks(tensors: Iterable[Tensor], kind: str) -> list[dict[int, Any] | None]:
    with without_function_modes():
        return list(map(attrgetter(kind), tensors))


def storage_users(tensor: Tensor) -> int:
    """Grows by one with each tensor that shares its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator may give to others once the tensor itself has gone."""
    if tensor._is_zerotensor():  # Such as the gradient of `sgn`, which has no memory.
        return tensor
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), tensor.device, own.nbytes())
    alias = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = alias.conj() if tensor.is_conj() else alias
    return torch._neg_view(alias) if tensor.is_neg() else alias


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """As assigning to `.data`, which cannot go to the meta device or leave it."""
    torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    with unobserved():
        return tensor._indices(), tensor._values()


op_packet: Callable[[Any], Any] = attrgetter("_overloadpacket")
#: How many autograd nodes this thread has made so far, and how many it had made before a given node.
graph_nodes_made = torch._C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
#: Whether the backward pass that is running includes a node.
will_run = torch._C._will_engine_execute_node


@cache
def op_name(op: Any) -> str:
    """A custom operator keeps its namespace, so that it is not taken for torch's own of that name."""
    return str(op._schema.name).removeprefix("aten::")


@cache
def op_parameters(op: Any) -> list[tuple[str, bool]]:
    """The name of each of an operator's parameters, and whether the operator writes to it."""
    return [(a.name, a.alias_info is not None and a.alias_info.is_write) for a in op._schema.arguments]


@cache
def op_defaults(op: Any) -> dict[str, Any]:
    """Each parameter in order, with its default or else None."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def op_blank_results(op: Any) -> list[int | None]:
    """None for each result that is a tensor, and 0 for each other."""
    return [None if "Tensor" in str(result.type) else 0 for result in op._schema.returns]


@cache
def op_returns_tensors(op: Any) -> bool:
    """Whether it has results, and each is one tensor."""
    return {str(result.type) for result in op._schema.returns} == {"Tensor"}


def op_allocates(op: Any) -> bool:
    return any(result.alias_info is None for result in op._schema.returns)


def saved(node: Any, name: str) -> Any:
    """What an autograd node keeps for its backward."""
    return getattr(node, f"_saved_{name}")


def input_shapes(node: Any) -> list[Sequence[int]]:
    """The shapes of the tensors whose gradients flow into an autograd node."""
    return [meta.shape for meta in node._input_metadata]


def inside_custom_function() -> bool:
    """Only `autograd.Function.forward` and inference mode switch forward-mode differentiation off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor beneath those that `torch.func` wraps around it."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def inside_transform() -> bool:
    """Under `torch.func`, forward-mode differentiation or a JIT trace, a tensor carries more than its values."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return bool(forward_mode or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())


NormWithStatistics = nn.modules.batchnorm._NormBase
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
HOOK_REGISTRIES = frozenset(name for name in vars(nn.Module()) if "_hooks" in name)
#: A module's attributes that only `state_dict` and `load_state_dict` look at.
STATE_DICT_FIELDS = frozenset(name for name in vars(nn.Module()) if "state_dict" in name or "persistent" in name)


def own_parameters(module: nn.Module) -> list[Tensor]:
    """`parameters(recurse=False)` takes ten times as long, which shows on thousands of modules."""
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def own_buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module._buffers.values() if buffer is not None]


def global_module_hooks() -> list[dict[int, Any]]:
    """The registries of the hooks that run for every module."""
    return [hooks for name, hooks in vars(nn.modules.module).items() if re.fullmatch(r"_global_\w+ward\w*_hooks", name)]


def forward_of(module: nn.Module) -> Any:
    """That of its class. Asking a TorchScript class for it in the usual way raises."""
    return inspect.getattr_static(type(module), "forward", None)


def only_records_statistics(module: nn.Module) -> bool:
    """Whether its output is the same whatever its last forward pass wrote to its buffers."""
    own = str(getattr(forward_of(module), "__module__", "")).startswith("torch.nn.")
    return isinstance(module, NormWithStatistics) and own and module.training


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """Moves one module as `Module.to` would, through any override of `_apply` or `Tensor.to`."""
    if type(module)._apply is nn.Module._apply:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
    else:
        module.to(device)


def persistent_buffers(modules: Iterable[nn.Module]) -> set[Tensor]:
    """Those that are in a `state_dict`."""
    return {b for m in modules for k, b in m.named_buffers(recurse=False) if k not in m._non_persistent_buffers_set}


def set_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    if name in module._buffers:
        module._buffers[name] = value


STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def takes_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` reads `grad_scale` and `found_inf` on the device, as it does for `GradScaler`."""
    # SGD does too, but a first step that it skips leaves its momentum uninitialised.
    own = isinstance(optimizer, torch.optim.Adam) and type(optimizer).step.__module__.startswith("torch.optim.")
    return own and all(group.get("fused") for group in optimizer.param_groups)


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [hook for name in STEP_HOOKS for hook in getattr(optimizer, name, {}).values()]


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that never ran `Optimizer.__init__`."""
    return all(hasattr(optimizer, name) for name in STEP_HOOKS)


def step_additions(optimizer: torch.optim.Optimizer) -> tuple[bool, bool]:
    """Whether `step` has hooks of its own, and whether global hooks or a wrapper expect it to be called."""

    def any_foreign(hooks: Iterable[Any]) -> bool:
        return any(not getattr(hook, "__module__", "").startswith("lean_trainer.") for hook in hooks)

    own = vars(optimizer).get("step")
    home = getattr(getattr(own, "__code__", None), "co_filename", None)
    wrapped = own is not None and home != torch.optim.lr_scheduler.__file__
    for_all = (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
    return any_foreign(step_hooks(optimizer)), wrapped or any_foreign(for_all)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tells a scheduler that its optimizer has stepped, when a replacement did so in its place."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


LoaderIterator = dataloader._BaseDataLoaderIter
#: The indices that a `DataLoader`'s iterator has yet to read.
indices_of: Callable[[Any], Iterator[Any]] = attrgetter("_sampler_iter")


def iterates_as_usual(loader: DataLoader[Any]) -> bool:
    """Whether its class makes iterators as `DataLoader` does."""
    names = ("__iter__", "_get_iterator", "_index_sampler")
    return all(getattr(type(loader), name) is getattr(DataLoader, name) for name in names)


def with_sampler(loader: Any, name: str, sampler: Any) -> Any:
    """A copy of a `DataLoader`, without its waiting workers. The class refuses another sampler once it is built."""
    other = copy.copy(loader)
    vars(other).update({name: sampler, "_iterator": None})
    return other


def waiting_workers(loader: Any) -> Any:
    """The iterator in which a `DataLoader` keeps its persistent workers, if it has started any."""
    return getattr(loader, "_iterator", None) if isinstance(loader, DataLoader) else None


def has_waiting_workers(loader: Any) -> bool:
    return waiting_workers(loader) is not None


def stop_workers(loader: Any, batches: Any = None) -> None:
    """Ends those of an iterator or of its loader. torch would wait five seconds for each one that is stuck."""
    batches = batches if hasattr(batches, "_workers") else waiting_workers(loader)
    if isinstance(batches, dataloader._MultiProcessingDataLoaderIter):
        for worker in batches._workers:
            worker.terminate()
        batches._shutdown_workers()
        if waiting_workers(loader) is batches:
            loader._iterator = None


def uncompiled(model: nn.Module) -> nn.Module:
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


def is_compiling() -> bool:
    """Whether this thread is tracing or compiling, which `torch.compiler.is_compiling` tells only the traced code."""
    return torch._guards.CompileContext.try_get() is not None


def inductor(graph: Any, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx  # Importing it takes seconds.

    if any(isinstance(value, torch.SymInt) for value in inputs):  # That fusion would be compiled for ranges of sizes.
        options = options | {"triton.mix_order_reduction": False}
    return compile_fx(graph, list(inputs), config_patches=options)


def unfused(graph: Any, inputs: Sequence[Any]) -> Any:
    """The same kernels as in eager mode. Run as it is, a traced graph would recompute with new random draws."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, list(inputs))


@contextmanager
def function_modes_removed() -> Iterator[None]:
    """Takes them off their stack, where `torch.compile` would find and trace even those that are switched off."""
    modes = [torch.overrides._pop_mode() for _ in function_modes()]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def mark_lengths(tensors: Iterable[Tensor], lengths: Container[int]) -> None:
    """Lets the first compilation take any size on the axes that have one of these."""
    for tensor in (t for t in tensors if type(t) is Tensor and not t.is_nested):
        for axis in (axis for axis, size in enumerate(tensor.shape) if size in lengths):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)


@contextmanager
def strict_compilation(*, generalise: bool, recomputing: bool) -> Iterator[None]:
    """Guards notice a hook that is added later, and a backward that cannot be compiled fails at once.

    `generalise` makes a size or a number that has changed an argument, instead of compiling for each value.
    With `recomputing`, a product's input is made again from an earlier product's result, and is not saved.
    """
    from torch._dynamo import config as tracing
    from torch._functorch import config as lowering

    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # It warns of each selective checkpoint.
    # Recomputed draws must come from the default generator, which is the one that a retry winds back.
    with (
        tracing.patch(skip_nnmodule_hook_guards=False, automatic_dynamic_shapes=generalise),
        # torch 2.11 would otherwise miss a weight that has been unfrozen or cast.
        tracing.patch(skip_tensor_guards_with_matching_dict_tags=False, use_recursive_dict_tags_for_guards=False),
        # What a recomputed block does to Python's objects happens once, in its forward pass.
        tracing.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        lowering.patch(force_non_lazy_backward_lowering=True, graphsafe_rng_functionalization=False),
        lowering.patch(ban_recompute_materialized_backward=not recomputing),
    ):
        yield


#: Queues a CUDA kernel that only spins, for so many cycles.
keep_busy = torch.cuda._sleep


@contextmanager
def without_autocast(operators: Iterable[str]) -> Iterator[None]:
    """On a GPU, these operators of ATen keep their input's dtype. Unlike a mode, that holds in compiled code too."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in operators:
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCUDA", allow_override=True)
        yield


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Lets the CUDA allocator grow one mapping, so that holes between blocks do not eat the budget."""
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise RuntimeError(
            f"A budget cannot be measured or kept with the {backend} allocator. Use torch's own: "
            "take the backend out of PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF, and install no other allocator."
        )
    before = torch.cuda.memory._snapshot()["allocator_settings"]
    if before["expandable_segments"]:
        yield
        return
    # Setting one option resets the others, so the user's own are given again.
    own = before["PYTORCH_CUDA_ALLOC_CONF"].split(",")
    others = [option for option in own if option and "expandable_segments" not in option]
    torch._C._accelerator_setAllocatorSettings(",".join([*others, "expandable_segments:True"]))
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(",".join([*others, "expandable_segments:False"]))


def rendezvous_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


@cache
def fsdp_collectives() -> tuple[Any, Any]:
    """FSDP2's own all-gather and reduce-scatter."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives  # Importing it takes a second.

    return _fsdp_collectives.DefaultAllGather(), _fsdp_collectives.DefaultReduceScatter()


def around_fsdp_reduce(unit: Any, around: Callable[[Callable[[], None]], None]) -> None:
    """`around` is given the function that reduces a unit's gradients and frees its gathered weights."""
    group = unit._get_fsdp_state()._fsdp_param_group
    reduce = group.post_backward
    group.post_backward = lambda *_: around(reduce)


def empty_fsdp_unit(unit: Any) -> None:
    """Makes it let go of its shards, their gradients and its buffers."""
    state = unit._get_fsdp_state()
    for parameter in state._fsdp_param_group.fsdp_params:
        parameter.sharded_param.grad = None
        parameter._sharded_param_data = parameter.sharded_param._local_tensor = torch.empty(0, device="meta")
    state._fsdp_param_group._all_gather_result = None
    vars(state._comm_ctx).clear()


def set_local_tensor(sharded: Any, local: Tensor) -> None:
    """Of a `DTensor`. It may have another dtype."""
    sharded._local_tensor = local


def silent_process_group() -> Any:
    """A group of all ranks whose collectives send nothing. Every rank must call this."""
    import torch.testing._internal.distributed.fake_pg  # It registers the backend.

    return torch.distributed.new_group(backend="fake")
