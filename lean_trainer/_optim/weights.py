"""Where the model's tensors are and in what format, and how to give them back as they came."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lean_trainer._core import _torch
from lean_trainer._core.memory import link
from lean_trainer._core.memory.host import is_locked, pinned_like
from lean_trainer._core.memory.storages import tensors_in
from lean_trainer._core.tensors import HOST, SIXTEEN_BITS, full_dtype, row_slices
from lean_trainer._optim.shards import Shards

_EVERY_MODULES = frozenset(vars(nn.Module()))


def master_dtype(working: torch.dtype, *, compensated: bool = False) -> torch.dtype:
    """bf16 is the upper half of fp32, so 16 more bits make it exact. fp16 needs a whole copy."""
    if working is not torch.bfloat16:
        return torch.float32
    return torch.int8 if compensated else torch.int16


def carry(updates: int | None) -> int:
    """What is added to the 8 bits that a compensated weight drops.

    It takes each value once in 256 updates, evenly spread, so a step too small for 24 bits arrives on average.
    """
    return 128 if updates is None else updates * 159 % 256


def join(weight: Tensor, master: Tensor) -> Tensor:
    """The fp32 value of a 16-bit weight. If a hook has written to the weight, the hook wins."""
    full = weight.float()
    if master.is_floating_point():
        return torch.where(master.to(weight.dtype) == weight, master, full, out=full)
    full.view(torch.int32).add_(master, alpha=256 if master.dtype is torch.int8 else 1)
    return full.masked_fill_(weight == 0, 0)  # A borrow from zero would give NaN.


def split(full: Tensor, weight: Tensor, master: Tensor, updates: int | None = None) -> None:
    """The reverse of `join`, which overwrites `full`."""
    bits = full.view(torch.int32)
    # The lower bits read as a signed number are the error of rounding to the nearest bf16.
    if master.dtype is torch.int16:
        bits.sub_(master.copy_(bits))
    elif master.dtype is torch.int8:
        bits.add_(carry(updates)).bitwise_right_shift_(8)
        bits.sub_(master.copy_(bits)).bitwise_left_shift_(8)
    else:
        master.copy_(full)
    weight.copy_(full)


def split_rows(full: Tensor, weight: Tensor, master: Tensor | None, rows: slice | None) -> None:
    """Splits into some rows of a weight whose master bits, if it has any, may be on another device."""
    if master is None:
        weight[rows] = full
    else:
        split(full, weight[rows], bits := torch.empty_like(full, dtype=master.dtype))
        master[rows] = bits


_Dtypes = Mapping[Tensor, torch.dtype]


class _Target(NamedTuple):
    """Where a weight is used, where its master bits go, and whether the weight itself is kept on the host."""

    device: torch.device
    master_device: torch.device = HOST
    offloaded: bool = False

    def empty(self, like: Tensor, dtype: torch.dtype, place: torch.device) -> Tensor:
        """What waits on the host for a GPU is pinned."""
        pin = place == HOST and link.is_accelerator(self.device)
        return pinned_like(like, dtype) if pin else torch.empty_like(like, dtype=dtype, device=place)


class Weights:
    """Converts and moves tensors through `.data`, so that objects, names and ties survive."""

    def __init__(self, roots: Sequence[nn.Module], shards: Shards) -> None:
        #: The bits that 16-bit weights lack. Those of a model that came in 16 bits stay for the next fit.
        self.masters: dict[Tensor, Tensor] = {}
        #: The pinned values of the weights that are offloaded to the host while the model trains on a GPU.
        self.offloaded: dict[Tensor, Tensor] = {}
        #: Whether their parameters now hold placeholders on the GPU.
        self.concealed = False
        self._placeholders: dict[Tensor, Tensor] = {}
        self.shards = shards
        #: Whether this rank was given the model on the meta device, and so may have no room for all of it.
        self.came_on_meta = False
        #: The tensors that have had their values from rank 0 in this run.
        self.broadcast: set[Tensor] = set()
        #: Frozen models beside the roots, and those of their weights that require a gradient but are never given one.
        self.companions: list[nn.Module] = []
        self.unfrozen_companions: set[Tensor] = set()
        self._roots = roots
        self._outside: list[Tensor] = []
        self._arrived: dict[Tensor, tuple[torch.dtype, torch.device]] = {}
        #: The versions of the weights that kept their master bits when the model was handed back.
        self._versions: dict[Tensor, int] = {}
        self._ever_compensated: set[Tensor] = set()

    def modules(self) -> Iterator[nn.Module]:
        return iter(dict.fromkeys(module for root in (*self._roots, *self.companions) for module in root.modules()))

    def parameters(self) -> list[Tensor]:
        roots = (*self._roots, *self.companions)
        return list(dict.fromkeys([*(p for root in roots for p in root.parameters()), *self._outside]))

    def trains(self, parameter: Tensor) -> bool:
        return parameter.requires_grad and parameter not in self.unfrozen_companions

    def add_companion(self, module: nn.Module) -> None:
        self.unfrozen_companions |= {p for p in module.parameters() if p.requires_grad}.difference(self.parameters())
        self.companions.append(module)

    def release_companions(self) -> None:
        """Each of their own tensors gets its dtype back, where it came from."""
        if not self.companions:
            return
        modules, parameters = list(self.modules()), self.parameters()
        self.reveal()
        self.companions, self.unfrozen_companions = [], set()
        kept_modules, kept = set(self.modules()), set(self.parameters())
        modules, parameters = [m for m in modules if m not in kept_modules], [p for p in parameters if p not in kept]
        for parameter in parameters:
            self.offloaded.pop(parameter, None)
            self._placeholders.pop(parameter, None)
        home = next((self._arrived[p][1] for p in parameters if p in self._arrived), None)
        if home is not None:
            self._restore(modules, parameters, None, home)
        for tensor in (*parameters, *(buffer for module in modules for buffer in module.buffers(recurse=False))):
            self._arrived.pop(tensor, None)
            self.masters.pop(tensor, None)

    def others(self) -> list[Tensor]:
        found = (t for m in self.modules() for t in (*_torch.own_buffers(m), *_loose_tensors(m)))
        return [tensor for tensor in dict.fromkeys(found) if not isinstance(tensor, nn.Parameter)]

    def include(self, parameters: Iterable[Tensor]) -> None:
        """Adds parameters that are in the optimizer and in no module."""
        self._outside = list(parameters)

    def any_lazy(self) -> bool:
        return any(map(nn.parameter.is_lazy, (*self.parameters(), *self.others())))

    @property
    def is_arranged(self) -> bool:
        """False before a plan has taken the model in, and once it has been handed back."""
        return bool(self._arrived)

    def is_as_arrived(self) -> bool:
        return not self.offloaded and all(tensor.dtype is dtype for tensor, (dtype, _) in self._arrived.items())

    def arrived_dtype(self, tensor: Tensor) -> torch.dtype:
        return self._arrived.setdefault(tensor, (tensor.dtype, tensor.device))[0]

    def bytes_as_arrived(self) -> int:
        return sum(t.numel() * self.arrived_dtype(t).itemsize for t in (*self.parameters(), *self.others()))

    def working_dtypes(self, downcast: _Dtypes, *, upcast_frozen: bool) -> dict[Tensor, torch.dtype]:
        """Each parameter's dtype in a step: fp32 if it trains, unless a strategy downcasts it."""
        arrived = {p: self.arrived_dtype(p) for p in self.parameters()}
        upcast = {p for p in arrived if self.trains(p) or (upcast_frozen and type(p) is nn.Parameter)}
        return {p: downcast.get(p, full_dtype(dtype) if p in upcast else dtype) for p, dtype in arrived.items()}

    def stored(self, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tensor's current data, and its master bits if it has any that still go with it."""
        weight, master = (
            self.offloaded.get(tensor, self.shards.set_aside.get(tensor, tensor.data)),
            self.masters.get(tensor),
        )
        usable = master is not None and master.shape == weight.shape and weight.dtype in SIXTEEN_BITS
        return weight, master if usable else None

    def give_master(self, parameter: Tensor) -> Tensor:
        """For a 16-bit weight that is about to get values which it cannot hold."""
        self.masters[parameter] = self.stored(parameter)[0].to(HOST, torch.float32)
        self._versions[parameter] = _torch.version(parameter)
        return self.masters[parameter]

    def forget_overwritten(self) -> None:
        """Drops the master bits of weights that have been loaded or cast since they were handed back."""
        for parameter, version in self._versions.items():
            if _torch.version(parameter) != version or parameter.dtype not in SIXTEEN_BITS:
                self.masters.pop(parameter, None)
        self._versions = {}

    def conceal(self) -> None:
        """Makes each offloaded weight look as if it were on the GPU, so that its gradient arrives there."""
        if not self.concealed:
            for parameter, on_host in self.offloaded.items():
                if parameter.data_ptr() != on_host.data_ptr():  # A hook has assigned to `.data`.
                    on_host.copy_(parameter.data)
                parameter.data = self._placeholders[parameter]
            self.concealed = True

    def reveal(self) -> None:
        if self.concealed:
            for parameter, on_host in self.offloaded.items():
                parameter.data = on_host
            self.concealed = False

    def make_whole(self, parameter: Tensor, value: Tensor) -> None:
        """Puts a sharded weight's true value in the place of its shard."""
        self.arrived_dtype(parameter)
        parameter.data = value
        self.masters.pop(parameter, None)
        self.shards.drop(parameter)

    def give_back_to_meta(self) -> None:
        for parameter in self.parameters():
            shape, dtype = self.shards.shape_of(parameter), self.arrived_dtype(parameter)
            _torch.replace_data(parameter, torch.empty(shape, dtype=dtype, device="meta"))
            del self._arrived[parameter]
        for parameter in list(self.shards.shapes):
            self.shards.drop(parameter)
        self.masters, self._versions = {}, {}

    @property
    def on_meta(self) -> bool:
        return any(tensor.is_meta for tensor in (*self.parameters(), *self.others()))

    def arrange(
        self,
        device: torch.device,
        dtypes: _Dtypes,
        *,
        resident_masters: Container[Tensor] = (),
        offloaded: Collection[Tensor] = (),
        compensated: bool | None = None,
        updating: bool = True,
    ) -> None:
        """Puts the model on the device, except for the `offloaded` weights, which get placeholders there.

        Master bits stay on the host, except those of `resident_masters`. With `compensated` unset, they keep their
        width, so nothing is lost. Unless `updating`, a weight that stays in 16 bits gets none.
        """
        self.stop_offloading()
        modules = list(self.modules())
        _move_quantized(modules, device)

        def growth(p: Tensor) -> int:
            return (
                (p.device != device)
                + (dtypes[p].itemsize > p.element_size())
                + (p in resident_masters)
                - 2 * (p in offloaded)
            )

        for p in sorted(dtypes, key=growth):  # Make room before taking it.
            target = _Target(device, device if p in resident_masters else HOST, p in offloaded)
            if updating or p.dtype is not dtypes[p]:
                self._convert(p, dtypes[p], target, compensated)
            else:
                self._move(p, target)
        self.offloaded.update({p: p.data for p in offloaded})
        # A use that gets round the streaming gives NaN, which a trial notices.
        self._placeholders = {p: p.new_full((), torch.nan, device=device).expand(p.shape) for p in offloaded}
        self.conceal()
        # Buffers must match weights that arrived in 16 bits and were upcast.
        arrived_in_16_bits = any(self.arrived_dtype(p) in SIXTEEN_BITS for p in dtypes)
        all_upcast = arrived_in_16_bits and set(dtypes.values()).isdisjoint(SIXTEEN_BITS)
        for module in modules:
            upcast = all_upcast or any(p.dtype is torch.float32 for p in module.parameters(recurse=False))
            for buffer in module.buffers(recurse=False):
                arrived = self.arrived_dtype(buffer)
                _assign(buffer, buffer.to(device, full_dtype(arrived) if upcast else arrived))
        _flatten_recurrent(modules)

    def hand_back(self, device: torch.device | None) -> None:
        """Restores the dtypes, on `device` or else where each tensor came from."""
        self.stop_offloading()
        home = device or next((place for _, place in self._arrived.values()), HOST)
        self._restore(list(self.modules()), self.parameters(), device, home)
        self.masters = {p: master for p, master in self.masters.items() if master.is_floating_point() or master.any()}
        self._versions = {parameter: _torch.version(parameter) for parameter in self.masters}
        self._arrived.clear()

    def _restore(
        self, modules: list[nn.Module], parameters: list[Tensor], device: torch.device | None, home: torch.device
    ) -> None:
        for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
            dtype, place = self._arrived.get(parameter, (parameter.dtype, parameter.device))
            if parameter.dtype is dtype:
                self._move(parameter, _Target(device or place))
            elif dtype not in SIXTEEN_BITS:
                self._convert(parameter, dtype, _Target(device or place))
            else:
                self._round(parameter, dtype, device or place)
        _move_quantized(modules, home)
        for module in modules:
            # A buffer that a forward pass replaced is not the one that arrived.
            own = [self._arrived[p][0] for p in module.parameters(recurse=False) if p in self._arrived]
            for buffer in module.buffers(recurse=False):
                guess = own[0] if own and own[0] in SIXTEEN_BITS and buffer.dtype is torch.float32 else buffer.dtype
                dtype, place = self._arrived.get(buffer, (guess, home))
                _assign(buffer, buffer.to(device or place, dtype))
        _flatten_recurrent(modules)

    def stop_offloading(self) -> None:
        self.reveal()
        self.offloaded.clear()
        self._placeholders.clear()

    def _round(self, parameter: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Rounds to 16 bits as `Tensor.to` does, and keeps the full value on the host if that loses anything."""
        if parameter.dtype in SIXTEEN_BITS:
            self._convert(parameter, torch.float32, _Target(parameter.device))
        full = parameter.data
        _assign(parameter, full.to(device, dtype))
        if not all(torch.equal(full[rows], parameter.data[rows].to(full)) for rows in row_slices(full)):
            self.masters[parameter] = full.to(HOST)

    def _move(self, parameter: Tensor, target: _Target) -> None:
        if not target.offloaded:
            locked = type(parameter) is nn.Parameter and is_locked(parameter)
            _assign(parameter, parameter.data.to(target.device, copy=True) if locked else parameter.to(target.device))
        elif link.is_accelerator(target.device) and not is_locked(parameter):
            _assign(parameter, pinned_like(parameter).copy_(parameter.data))
        master = self.masters.get(parameter)
        if master is not None and master.device != target.master_device:
            self.masters[parameter] = target.empty(master, master.dtype, target.master_device).copy_(master)

    def _convert(self, parameter: Tensor, dtype: torch.dtype, target: _Target, compensated: bool | None = None) -> None:
        downcast, had = dtype in SIXTEEN_BITS, getattr(self.masters.get(parameter), "dtype", None)
        if had is torch.int8:
            self._ever_compensated.add(parameter)
        if compensated is None:
            was_compensated = downcast and parameter in self._ever_compensated
            compensated = had is torch.int8 or (was_compensated and _fits_24_bits(parameter))
        # A weight that does not train keeps every bit. One that does is updated through its master bits.
        wanted = master_dtype(dtype, compensated=compensated and self.trains(parameter))
        if parameter.dtype is dtype and (had is wanted or not (downcast and self.trains(parameter))):
            return self._move(parameter, target)
        (old, old_master), device = self.stored(parameter), target.device
        if old_master is not None and not target.offloaded and (had, old_master.device) == (dtype, device):
            weight = old_master
        else:
            weight = target.empty(old, dtype, HOST if target.offloaded else device)
        master = target.empty(weight, wanted, target.master_device) if downcast else None
        workplace = old.device if device == HOST else device
        for rows in row_slices(weight):
            if old_master is None:
                full = old[rows].to(workplace, torch.float32, copy=True)
            else:
                full = join(old[rows].to(workplace), old_master[rows].to(workplace))
            split_rows(full, weight, master, rows)
            del full
        _assign(parameter, weight)
        self.masters.pop(parameter, None)
        if master is not None:
            self.masters[parameter] = master


def is_quantized(module: nn.Module) -> bool:
    """Whether a module keeps weights in a format of its own, which must be moved and never cast."""
    for p in _torch.own_parameters(module):
        if type(p) is not nn.Parameter or not (p.is_complex() or (p.is_floating_point() and p.element_size() > 1)):
            return True
    return any(b.dtype in (torch.uint8, torch.int8) for b in _torch.own_buffers(module))


def _loose_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Tensors that are neither parameter nor buffer, such as a quantized layer's scales."""
    holders = [v for k, v in vars(module).items() if k not in _EVERY_MODULES]
    holders += [v for p in _torch.own_parameters(module) for v in vars(p).values()]
    for holder in holders:
        if type(holder) in (bool, int, float, str) or (isinstance(holder, dict) and not holder):  # As nearly all are.
            continue
        plain = not callable(holder) and not isinstance(holder, Tensor | dict) and hasattr(holder, "__dict__")
        yield from tensors_in(vars(holder) if plain else holder)


def _move_quantized(modules: list[nn.Module], device: torch.device) -> None:
    for module in filter(is_quantized, modules):
        if any(t.device != device for t in (*module.parameters(recurse=False), *_loose_tensors(module))):
            _torch.move_own_tensors(module, device)
            for tensor in _loose_tensors(module):
                _assign(tensor, tensor.to(device))


def _fits_24_bits(tensor: Tensor) -> bool:
    low_bytes = (tensor.data[rows].view(torch.int32) & 255 for rows in row_slices(tensor))
    return tensor.dtype is torch.float32 and not any(map(Tensor.any, low_bytes))


def _assign(tensor: Tensor, value: Tensor) -> None:
    if value is not tensor:
        tensor.data = value.detach()


def _flatten_recurrent(modules: list[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
