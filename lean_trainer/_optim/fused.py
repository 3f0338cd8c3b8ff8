"""Adam's update in one kernel a part, on the state of the user's own optimizer."""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lean_trainer import _kernels, _torch
from lean_trainer._errors import OtherCode
from lean_trainer._memory.host import dense_strides, pinned_like
from lean_trainer._optim import packing, placement
from lean_trainer._optim.groups import departs_from_adam
from lean_trainer._optim.layout import Layout, Part
from lean_trainer._optim.streaming import Cargo, Conveyor
from lean_trainer._optim.updater import Factor, Updater
from lean_trainer._optim.weights import HOST

_MOMENTS = ("exp_avg", "exp_avg_sq")
_ANY_GROUP = {"lr": 0, "weight_decay": 0, "betas": (0.9, 0.9), "eps": 1, "decoupled_weight_decay": True}


def kernels_work(layout: Layout, device: torch.device) -> bool:
    """Builds the kernel for each format, so that a failure comes before any weight changes."""

    def launch() -> None:
        from lean_trainer._optim.adam_kernel import adam

        def zeros(dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(packing.BLOCK, dtype=dtype, device=device)

        formats = {
            (layout.dtypes[p], p in layout.narrow, layout.master_dtype(p), p in layout.packed)
            for p in layout.parameters
        }
        for dtype, narrow, bits, packed in formats:
            state = zeros(torch.uint8 if packed else torch.float32)
            tensors = zeros(dtype), zeros(bits) if narrow else None, zeros(dtype), (state, state)
            scales = (zeros(), zeros()) if packed else None
            for step in (1, 2):  # The second launch takes a shorter way.
                adam(*tensors, scales, gate=zeros(), group=_ANY_GROUP, step=step)

    return _kernels.works(device, launch)


class FusedAdam(Updater):
    gated = True

    def _reserve(self) -> None:
        from lean_trainer._optim.adam_kernel import adam

        self._kernel: Callable[..., None] = adam
        self._lagging: deque[tuple[Any, object, int]] = deque()
        self._lagged = 0
        #: State that no update has used yet. The optimizer shows it only during a step, since torch's would have none.
        self._unused: dict[Tensor, dict[str, Any]] = {}
        self._stepped: list[Tensor] = []
        #: For each parameter, the tensor that counts its steps, that tensor's version, and the count.
        self._counts: dict[Tensor, tuple[Tensor, int, int]] = {}
        self._strides = {
            p: torch.empty(p.shape, device="meta").stride() if p in self.layout.packed else dense_strides(p)
            for p in self.layout.parameters
            if p not in self.layout.away
        }
        for parameter in self._strides:
            self._restore_order(parameter)
        super()._reserve()

    def begin(self, turn: int) -> None:
        if departs_from_adam(self._optimizer):
            self.committed = False
            raise OtherCode("the optimizer's settings have changed")
        self._groups = {parameter: group for group in self._optimizer.param_groups for parameter in group["params"]}
        self._stepped = []
        for parameter in self.layout.parameters:
            if not self._optimizer.state.get(parameter):
                if parameter not in self._unused:
                    self._unused[parameter] = self._new_state(parameter)
                self._optimizer.state[parameter] = self._unused[parameter]
            count, known = self._optimizer.state[parameter]["step"], self._counts.get(parameter)
            if known is None or known[0] is not count or known[1] != _torch.version(count):
                self._counts[parameter] = count, _torch.version(count), int(count)  # May wait for the device.
                self._restore_order(parameter)
                self._conform(parameter)
        super().begin(turn)

    def _conform(self, parameter: Tensor) -> None:
        """`load_state_dict` gives state the order that it was saved in, and its weight's format and place."""
        state, packed = self._optimizer.state[parameter], parameter in self.layout.packed
        if packed != bool(packing.packed_keys(state)):
            placement.conform(state, parameter, self.layout, trial=False)
        weight, dtype = self._weights.away.get(parameter, parameter.data), torch.uint8 if packed else torch.float32
        place = HOST if parameter in self.layout.offloaded else self._device
        for key in _MOMENTS:
            if (state[key].stride(), state[key].dtype, state[key].device) != (weight.stride(), dtype, place):
                state[key] = self._zeros(parameter, dtype).copy_(state[key])
            if packed:
                state[packing.scales_key(key)] = state[packing.scales_key(key)].to(self._device, torch.float32)

    def _restore_order(self, parameter: Tensor) -> None:
        """The kernel walks memory flatly, and a hook may have assigned a weight in another order."""
        strides = self._strides.get(parameter)
        if strides is not None and parameter.stride() != strides:
            parameter.data = parameter.new_empty_strided(parameter.shape, strides).copy_(parameter.data)

    def _zeros(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        like = self._weights.away.get(parameter, parameter.data)
        if parameter in self.layout.offloaded:
            return pinned_like(like, dtype).zero_()
        return torch.zeros_like(like, dtype=dtype)

    def _new_state(self, parameter: Tensor) -> dict[str, Any]:
        group, packed = self._groups[parameter], parameter in self.layout.packed
        place = self._device if group["fused"] or group["capturable"] else HOST
        count = torch.zeros((), dtype=torch.float32, device=place)
        self._counts[parameter] = count, _torch.version(count), 0
        state = {"step": count}
        for key in _MOMENTS:
            state[key] = self._zeros(parameter, torch.uint8 if packed else torch.float32)
            if packed:
                state[packing.scales_key(key)] = torch.zeros(
                    packing.scales_shape(parameter.numel()), dtype=torch.float32, device=self._device
                )
        return state

    def _update(self, index: int, parts: list[Part], staged: Cargo, factor: Factor) -> None:
        for launch in self._launches(parts, staged, factor):
            launch()

    def _update_streamed(self, conveyor: Conveyor, index: int, parts: list[Part], factor: Factor) -> None:
        """Gradients come in bursts. On its own stream the update keeps the link busy while backward goes on."""
        if not self._lag_bytes:
            super()._update_streamed(conveyor, index, parts, factor)
            return
        link, main = self._link, self._link.main
        launches = self._launches(parts, conveyor.acquire(index, link.aside), factor)
        link.aside.wait_stream(main)
        with link.on(link.aside):
            for launch in launches:
                launch()
        done = link.mark(link.aside)
        conveyor.release(index, done)
        # A launch keeps its gradient alive until the computing stream has waited for it.
        size = sum(self.grads[part.parameter].nbytes for part in parts if part.last)
        self._lagging.append((done, launches, size))
        self._lagged += size
        while self._lagged > self._lag_bytes:
            done, _, size = self._lagging.popleft()
            main.wait_event(done)
            self._lagged -= size

    def _launches(self, parts: list[Part], staged: Cargo, factor: Factor) -> list[Callable[[], None]]:
        if isinstance(factor, Tensor):
            shared = factor.to(self._device)
        else:
            shared = torch.full((), factor, dtype=torch.float32, device=self._device)
        launches: list[Callable[[], None]] = []
        for part in parts:
            parameter = part.parameter
            state = self._optimizer.state[parameter]
            self._restore_order(parameter)
            weight, master, grad = self._tensors(part, staged)
            if grad.stride() != weight.stride():
                grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
            moments = tuple(staged[part, key] if (part, key) in staged else part.of(state[key]) for key in _MOMENTS)
            packed = parameter in self.layout.packed
            scales = tuple(part.blocks(state[packing.scales_key(key)]) for key in _MOMENTS) if packed else None
            options = {"group": self._groups[parameter], "step": self._counts[parameter][2] + 1}
            gate = self.gates.get(parameter, shared)
            launches.append(partial(self._kernel, weight, master, grad, moments, scales, gate=gate, **options))
        self._stepped += [part.parameter for part in parts if part.last]
        self.committed |= bool(parts)
        return launches

    def conclude(self, *, skipped: bool, applied: Collection[Tensor] = ()) -> None:
        super().conclude(skipped=skipped, applied=applied)
        if skipped:
            self._stepped = [parameter for parameter in self._stepped if parameter in applied]

    def end(self) -> None:
        if self._lagging:
            self._link.main.wait_stream(self._link.aside)
            self._lagging.clear()
            self._lagged = 0
        known = {parameter: self._counts[parameter] for parameter in self._stepped}
        for place in {count.device for count, _, _ in known.values()}:
            _torch.add_to_all([count for count, _, _ in known.values() if count.device == place], 1)
        self._counts |= {p: (count, _torch.version(count), steps + 1) for p, (count, _, steps) in known.items()}
        for parameter, state in list(self._unused.items()):
            shown = self._state.get(parameter)
            if parameter in known or (shown and shown is not state):
                del self._unused[parameter]
            elif shown:
                del self._state[parameter]
        self._stepped = []
        super().end()

    def close(self) -> None:
        super().close()
        self._unused.clear()
