"""Where the model's tensors are and in what format, and how to give them back as they came."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from lean_trainer import _torch
from lean_trainer._memory import link
from lean_trainer._memory.host import is_locked, pinned_like
from lean_trainer._memory.storages import tensors_in
from lean_trainer._optim.masters import SIXTEEN_BITS, full_dtype, join, master_dtype, split

HOST = torch.device("cpu")
#: A conversion works through a tensor in about this many slices, to keep its temporaries small.
CONVERSION_SLICES = 8
_SMALL_FOR_A_CARD = 1 << 22


def is_quantized(module: nn.Module) -> bool:
    """Whether a module keeps weights in a format of its own, which must be moved and never cast."""
    if any(type(p) is not nn.Parameter or not _is_number_format(p) for p in module.parameters(recurse=False)):
        return True
    return any(b.dtype in (torch.uint8, torch.int8) for b in module.buffers(recurse=False))


def _is_number_format(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex()


def loose_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Tensors that are neither parameter nor buffer, such as a quantized layer's scales."""
    holders = [v for k, v in vars(module).items() if k not in _torch.MODULE_REGISTRIES]
    holders += [v for p in module.parameters(recurse=False) for v in vars(p).values()]
    for holder in holders:
        plain = not callable(holder) and not isinstance(holder, Tensor | dict) and hasattr(holder, "__dict__")
        yield from tensors_in(vars(holder) if plain else holder)


class Weights:
    """Converts and moves tensors through `.data`, so that objects, names and ties survive."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots
        self._outside: list[Tensor] = []
        self._arrived: dict[Tensor, tuple[torch.dtype, torch.device]] = {}
        #: The bits that 16-bit weights lack. Those of a model that came in 16 bits stay for the next fit.
        self.masters: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}
        #: The pinned values of the weights that live on the host while the model trains on a card.
        self.away: dict[Tensor, Tensor] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.concealed = False
        #: Those that have had compensated updates.
        self._coarse: set[Tensor] = set()
        #: The weights that are away and whose values only another rank has, and what brings those.
        self.stale: set[Tensor] = set()
        self._refresh: Callable[[Collection[Tensor]], None] | None = None

    @property
    def is_whole(self) -> bool:
        return self._refresh is None

    def let_go(
        self, parameters: Iterable[Tensor], refresh: Callable[[Collection[Tensor]], None], *, frees: bool
    ) -> None:
        """Call it while they are concealed."""
        if self._refresh is None:
            self.stale, self._refresh = set(parameters), refresh
            for parameter in self.stale if frees else ():
                self.away[parameter] = self._stand_ins[parameter]
                if parameter in self.masters:
                    self.masters[parameter] = self.masters[parameter].new_zeros(()).expand(parameter.shape)

    def make_whole(self) -> None:
        if self._refresh is None:
            return
        stale, refresh = self.stale, self._refresh
        for parameter in stale:
            if self.away[parameter] is self._stand_ins[parameter]:
                self.away[parameter] = self.away[parameter].contiguous()
                parameter.data = parameter.data if self.concealed else self.away[parameter]
                if parameter in self.masters:
                    self.masters[parameter] = self.masters[parameter].contiguous()
        self.stale, self._refresh = set(), None
        try:
            refresh(stale)
        except BaseException:
            self.stale, self._refresh = stale, refresh
            raise

    def give_up_stale(self) -> None:
        """An old value beside the new ones would look like a trained model."""
        for parameter in self.stale:
            self.away[parameter].fill_(torch.nan)
        self.stale, self._refresh = set(), None

    def conceal(self) -> None:
        """Makes each weight that is away look as if it were on the card, so that its gradient arrives there."""
        if not self.concealed:
            for parameter, home in self.away.items():
                if parameter.data_ptr() != home.data_ptr():  # A hook has assigned to `.data`.
                    home.copy_(parameter.data)
                parameter.data = self._stand_ins[parameter]
            self.concealed = True

    def reveal(self) -> None:
        if self.concealed:
            for parameter, home in self.away.items():
                parameter.data = home
            self.concealed = False

    def _recall(self) -> None:
        self.make_whole()
        self.reveal()
        self.away.clear()
        self._stand_ins.clear()

    def forget_overwritten(self) -> None:
        """Drops the master bits of weights that have been loaded or cast since they were handed back."""
        for parameter, version in self._versions.items():
            if _torch.version(parameter) != version or parameter.dtype not in SIXTEEN_BITS:
                self.masters.pop(parameter, None)
        self._versions = {}

    def give_master(self, parameter: Tensor) -> Tensor:
        """For a 16-bit weight that is about to get values which it cannot hold."""
        self.masters[parameter] = parameter.data.to(HOST, torch.float32)
        self._versions[parameter] = _torch.version(parameter)
        return self.masters[parameter]

    @property
    def is_arranged(self) -> bool:
        """False before a plan has taken the model in, and once it has been handed back."""
        return bool(self._arrived)

    def is_as_arrived(self) -> bool:
        return not self.away and all(tensor.dtype is dtype for tensor, (dtype, _) in self._arrived.items())

    def modules(self) -> Iterator[nn.Module]:
        return iter(dict.fromkeys(module for root in self._roots for module in root.modules()))

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys([*(p for root in self._roots for p in root.parameters()), *self._outside]))

    def others(self) -> list[Tensor]:
        found = (t for m in self.modules() for t in (*m.buffers(recurse=False), *loose_tensors(m)))
        return [tensor for tensor in dict.fromkeys(found) if not isinstance(tensor, nn.Parameter)]

    def any_lazy(self) -> bool:
        return any(map(nn.parameter.is_lazy, (*self.parameters(), *self.others())))

    def include(self, parameters: Iterable[Tensor]) -> None:
        """Adds parameters that are in the optimizer and in no module."""
        self._outside = list(parameters)

    def arrived_dtype(self, tensor: Tensor) -> torch.dtype:
        return self._arrived.setdefault(tensor, (tensor.dtype, tensor.device))[0]

    def working_dtypes(
        self, narrowed: Mapping[Tensor, torch.dtype], *, widen_frozen: bool
    ) -> dict[Tensor, torch.dtype]:
        """Each parameter's dtype in a step: fp32 if it trains, unless a strategy narrows it."""
        dtypes = {}
        for parameter in self.parameters():
            arrived = self.arrived_dtype(parameter)
            widen = parameter.requires_grad or (widen_frozen and type(parameter) is nn.Parameter)
            dtypes[parameter] = narrowed.get(parameter, full_dtype(arrived) if widen else arrived)
        return dtypes

    def arrange(
        self,
        device: torch.device,
        dtypes: Mapping[Tensor, torch.dtype],
        *,
        near: Container[Tensor] = (),
        away: Collection[Tensor] = (),
        compensated: bool | None = None,
        updating: bool = True,
    ) -> None:
        """Puts the model on the device, but for the weights that are `away`, which it conceals.

        Master bits stay on the host, but for those of the `near` parameters. With `compensated` unset, they
        keep the width that they have, so nothing is lost. Unless `updating`, a weight that stays in 16 bits gets none.
        """
        self._recall()
        modules = list(self.modules())
        self._move_quantized(modules, device)

        def growth(p: Tensor) -> int:
            return (p.device != device) + (dtypes[p].itemsize > p.element_size()) + (p in near) - 2 * (p in away)

        for p in sorted(dtypes, key=growth):  # Make room before taking it.
            bits = device if p in near else HOST
            if updating or p.dtype is not dtypes[p]:
                self._convert(p, dtypes[p], device, bits, away=p in away, compensated=compensated)
            else:
                self._move(p, device, bits, away=p in away)
        for parameter in away:
            self.away[parameter] = parameter.data
            # A use that gets round the streaming gives NaN, which a trial notices.
            self._stand_ins[parameter] = parameter.new_full((), torch.nan, device=device).expand(parameter.shape)
        self.conceal()
        all_wide = any(self.arrived_dtype(p) in SIXTEEN_BITS for p in dtypes) and not {*dtypes.values()} & {
            *SIXTEEN_BITS
        }
        for module in modules:
            # Buffers must match weights that arrived in 16 bits and were widened.
            widened = all_wide or any(p.dtype is torch.float32 for p in module.parameters(recurse=False))
            for buffer in module.buffers(recurse=False):
                arrived = self.arrived_dtype(buffer)
                _assign(buffer, buffer.to(device, full_dtype(arrived) if widened else arrived))
        _flatten_recurrent(modules)

    def bytes_as_arrived(self) -> int:
        return sum(t.numel() * self.arrived_dtype(t).itemsize for t in (*self.parameters(), *self.others()))

    def hand_back(self, device: torch.device | None) -> None:
        """Restores the dtypes, on `device` or else where each tensor came from."""
        self._recall()
        modules = list(self.modules())
        home = device or next((place for _, place in self._arrived.values()), HOST)
        for parameter in sorted(self.parameters(), key=Tensor.numel, reverse=True):
            dtype, place = self._arrived.get(parameter, (parameter.dtype, parameter.device))
            if parameter.dtype is dtype:
                self._move(parameter, device or place, HOST)
            elif dtype not in SIXTEEN_BITS:
                self._convert(parameter, dtype, device or place, HOST)
            else:
                self._narrow_for_good(parameter, dtype, device or place)
        self.masters = {p: master for p, master in self.masters.items() if master.is_floating_point() or master.any()}
        self._versions = {parameter: _torch.version(parameter) for parameter in self.masters}
        self._move_quantized(modules, home)
        for module in modules:
            # A buffer that a forward pass replaced is not the one that arrived.
            own = [self._arrived[p][0] for p in module.parameters(recurse=False) if p in self._arrived]
            for buffer in module.buffers(recurse=False):
                guess = own[0] if own and own[0] in SIXTEEN_BITS and buffer.dtype is torch.float32 else buffer.dtype
                dtype, place = self._arrived.get(buffer, (guess, home))
                _assign(buffer, buffer.to(device or place, dtype))
        self._arrived.clear()
        _flatten_recurrent(modules)

    def _full(self, parameter: Tensor, rows: slice | None, device: torch.device) -> Tensor:
        """A copy of some rows in fp32."""
        weight, master = parameter.data, self.masters.get(parameter)
        if master is None or master.shape != weight.shape or weight.dtype not in SIXTEEN_BITS:
            return weight[rows].to(device, torch.float32, copy=True)
        return join(weight[rows].to(device), master[rows].to(device))

    def _narrow_for_good(self, parameter: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Rounds as `Tensor.to` does, and keeps the full value on the host if that loses anything."""
        full = parameter.data
        if full.dtype in SIXTEEN_BITS:
            self._convert(parameter, torch.float32, parameter.device, HOST)
            full = parameter.data
        _assign(parameter, full.to(device, dtype))
        if not all(torch.equal(full[rows], parameter.data[rows].to(full)) for rows in row_slices(full)):
            self.masters[parameter] = full.to(HOST)

    def _move(
        self, parameter: Tensor, device: torch.device, master_device: torch.device, *, away: bool = False
    ) -> None:
        if not away:
            locked = type(parameter) is nn.Parameter and is_locked(parameter)
            _assign(parameter, parameter.data.to(device, copy=True) if locked else parameter.to(device))
        elif link.is_remote(device) and not is_locked(parameter):
            _assign(parameter, pinned_like(parameter).copy_(parameter.data))
        master = self.masters.get(parameter)
        if master is not None and master.device != master_device:
            self.masters[parameter] = _empty_on(master_device, master, master.dtype, device).copy_(master)

    def _convert(
        self,
        parameter: Tensor,
        dtype: torch.dtype,
        device: torch.device,
        master_device: torch.device,
        *,
        away: bool = False,
        compensated: bool | None = None,
    ) -> None:
        master = self.masters.get(parameter)
        narrow, had = dtype in SIXTEEN_BITS, getattr(master, "dtype", None)
        # A weight that does not train keeps every bit.
        if compensated is None:
            compensated = had is torch.int8 or (narrow and parameter in self._coarse and _fits_24_bits(parameter))
        compensated = compensated and parameter.requires_grad
        if had is torch.int8:
            self._coarse.add(parameter)
        wanted = master_dtype(dtype, compensated=compensated)
        # A 16-bit weight is updated through its master bits, so one that trains needs them.
        if parameter.dtype is dtype and (had is wanted or not (narrow and parameter.requires_grad)):
            self._move(parameter, device, master_device, away=away)
            return
        if master is not None and not away and (had, master.device, master.shape) == (dtype, device, parameter.shape):
            weight = master
        else:
            weight = _empty_on(HOST if away else device, parameter.data, dtype, device)
        master = _empty_on(master_device, weight, wanted, device) if narrow else None
        workplace = parameter.device if device == HOST else device
        for rows in row_slices(weight):
            full = self._full(parameter, rows, workplace)
            if master is None:
                weight[rows] = full
            else:
                bits = torch.empty_like(full, dtype=master.dtype)
                split(full, weight[rows], bits)
                master[rows] = bits
                del bits
            del full
        _assign(parameter, weight)
        self.masters.pop(parameter, None)
        if master is not None:
            self.masters[parameter] = master

    @staticmethod
    def _move_quantized(modules: list[nn.Module], device: torch.device) -> None:
        for module in filter(is_quantized, modules):
            if any(t.device != device for t in (*module.parameters(recurse=False), *loose_tensors(module))):
                _torch.move_own_tensors(module, device)
                for tensor in loose_tensors(module):
                    _assign(tensor, tensor.to(device))


def _fits_24_bits(tensor: Tensor) -> bool:
    if tensor.dtype is not torch.float32:
        return False
    return not any((tensor.data[rows].view(torch.int32) & 255).any() for rows in row_slices(tensor))


def _assign(tensor: Tensor, value: Tensor) -> None:
    if value is not tensor:
        tensor.data = value.detach()


def _empty_on(place: torch.device, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What waits on the host for a card is pinned."""
    if place == HOST and link.is_remote(device):
        return pinned_like(like, dtype)
    return torch.empty_like(like, dtype=dtype, device=place)


def row_slices(tensor: Tensor) -> list[slice | None]:
    if tensor.ndim < 2 or (tensor.is_cuda and tensor.numel() <= _SMALL_FOR_A_CARD):
        return [None]
    rows = -(-len(tensor) // CONVERSION_SLICES) or 1
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def _flatten_recurrent(modules: list[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
