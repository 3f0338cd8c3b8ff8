"""The predicted peak and time of one candidate plan."""

from dataclasses import dataclass, field

from lean_trainer._costs.basis import Basis
from lean_trainer._costs.clock import Times
from lean_trainer._costs.profile import Block, Gradients, Parking
from lean_trainer._costs.update import Update
from lean_trainer._job import Replacement
from lean_trainer._memory import link
from lean_trainer._optim.layout import Keeping

#: From this many passes on, 16-bit gradients are summed in fp32, or the later ones would round away.
WIDE_SUM_PASSES = 5
#: Graphs keep a pool of their own, which the rest of the step cannot use.
_POOL_FACTOR = 1.1
#: The higher this power, the better copies and compute are taken to hide each other.
_OVERLAP = 9
#: The share of a hidden copy's time that the step loses all the same.
_DRAG = 0.06
#: A sum on one rank and a broadcast from it each move this share of what a sum on all ranks does.
_SHARDED_TRAFFIC = 0.5


@dataclass
class Cost:
    """What a plan would take. `Strategy.estimate` edits it.

    A strategy of your own states its effect through the first three fields.
    """

    _basis: Basis
    #: Bytes added to the peak, or taken off it if negative.
    extra_bytes: int = 0
    #: The share of the forward and backward pass's memory that remains.
    activation_factor: float = 1.0
    #: By how much the step is longer.
    time_factor: float = 1.0

    _piece_rows: int | None = None
    _recomputed: tuple[Block, ...] = ()
    #: How many bytes of a pass's saved tensors may wait on the host.
    _parked: float = 0.0
    _in_backward: bool = False
    _spread: bool = False
    _keeping: Keeping = field(default_factory=Keeping)
    _replacement: Replacement | None = None
    _grain: int = 0
    #: By how much the search thinks less of the plan than its time says.
    _aversion: float = 1.0

    def _pieces(self, rows: int | None = None) -> tuple[int, float]:
        rows = self._basis.rows if rows is None else max(1, rows)
        pieces = -(-rows // (self._piece_rows or rows))
        return pieces, -(-rows // pieces) / rows

    def _passes(self) -> int:
        return self._pieces()[0] * self._basis.job.accumulate

    def _update(self) -> Update:
        return self._basis.update(self._replacement, self._grain, self._keeping)

    def _standing_bytes(self) -> int:
        update = self._update()
        own = self._basis.foreign_bytes + self._basis.weight_bytes - update.away + update.window + update.resident
        if not self._spread:
            return own
        on_host = self._keeping.sharded and not self._basis.machine.asynchronous
        shards = self._basis.shards(self._keeping)
        # The CPU holds the whole model while it plans, and whenever a hook looks.
        own += shards.buffer_bytes - shards.elsewhere * link.is_remote(self._basis.job.device)
        return own + self._basis.traffic.buffer_bytes + on_host * self._basis.traffic.other_masters

    def _kept_gradients(self) -> float:
        """The share of the gradients that the device holds when the passes end."""
        basis, total = self._basis, max(1, self._basis.profile.gradient_bytes)
        near = 1 - self._update().away_trained / total
        if not self._keeping.sharded:
            return near
        shards, remote = basis.shards(self._keeping), link.is_remote(basis.job.device)
        if self._passes() > 1:
            return max(0, near - remote * shards.elsewhere_trained / total)
        # The others' gradients leave as they come. On the CPU, its own take the place of the others' weights.
        return max(0, near * basis.traffic.share - (not remote) * shards.elsewhere / total)

    def _after_backward_bytes(self) -> int:
        """The update's gradients and temporaries. On the CPU the gradients take the place of the others' weights."""
        replaces = self._passes() == 1 and not link.is_remote(self._basis.job.device)
        return max(0, self._update().after_backward - replaces * self._basis.shards(self._keeping).elsewhere)

    def _floor_bytes(self) -> int:
        """The least that the plan takes even between steps."""
        basis = self._basis
        # On the CPU each weight is handed back in the same memory, with the byte that compensation has saved.
        regained = basis.narrow_gradient_bytes // 2 if self._keeping.compensated and basis.hand_back_bytes else 0
        return self._standing_bytes() + basis.hand_back_bytes + regained

    def _bytes(self) -> int:
        basis, update, passes = self._basis, self._update(), self._passes()
        gradients: Gradients = "freed" if self._in_backward else "present" if passes > 1 else "arriving"
        near = self._kept_gradients()
        peaks = basis.profile.peaks(self._recomputed, self._pieces()[1], gradients, self._parked, near)
        factor = self.activation_factor * (_POOL_FACTOR if "replayed" in basis.mode else 1)
        forward, backward = factor * peaks[0] + update.away_largest, factor * peaks[1] + 2 * update.window
        in_use = basis.shards(self._keeping).largest
        forward, backward = forward + in_use, backward + in_use
        # A region's gradients come all at once, and a graph's pass through two more buffers.
        backward += basis.region_gradient_bytes * ((self._in_backward or passes > 1) + 2 * ("replayed" in basis.mode))
        if self._in_backward:
            passing = max(forward, backward + update.in_backward)
        else:
            passing = max(forward, backward, self._after_backward_bytes())
            passing += near * basis.narrow_gradient_bytes * (passes >= WIDE_SUM_PASSES)
        passing += basis.dock_bytes * self._pieces()[1]
        passing += passing * basis.job.meter.waste + basis.job.meter.waste_bytes
        passing += basis.landing_bytes * (self._piece_rows is None)
        return max(self._floor_bytes(), int(self._standing_bytes() + passing + self.extra_bytes + basis.correction))

    def _parking(self) -> Parking:
        return self._basis.profile.parked(self._recomputed, self._pieces()[1], self._parked)

    def _parked_bytes(self) -> float:
        return self._parked and self._parking().total

    def _host_bytes(self) -> int:
        """For a plan that offloads. After the fit, all state waits there, and the model too if the card is small."""
        basis, update = self._basis, self._update()
        shards, remote = basis.shards(self._keeping), link.is_remote(basis.job.device)
        summed = update.away_trained + shards.elsewhere_trained * (remote and self._passes() > 1)
        gradients = summed * (not self._in_backward) * (1 + (self._passes() >= WIDE_SUM_PASSES))
        during = update.streamed + update.away + remote * shards.elsewhere + gradients + self._parked_bytes()
        model = basis.arrived_bytes * (basis.arrived_bytes + basis.foreign_bytes > basis.job.meter.room)
        masters = basis.narrow_gradient_bytes // (1 + self._keeping.compensated)
        return int(during and max(during, update.streamed + update.resident - masters + model))

    def _times(self, pace: tuple[float, float] | None = None, share: float = 1.0) -> Times:
        return self._timed_basis().clock.times(self._recomputed, share / self._pieces()[0], pace)

    def _link_seconds(self) -> float:
        """How long a step keeps the link busy, whether compute hides that or not."""
        update = self._update()
        copied = 2 * self._passes() * (update.away + self._parked_bytes())
        return (update.streamed + update.away_trained + copied) / self._basis.machine.link

    def _timed_basis(self) -> Basis:
        basis = self._basis
        return basis.unreplayed if basis.unreplayed and self._recomputed and not basis.replays_recomputed else basis

    def _seconds(
        self,
        *,
        passes: int | None = None,
        updating: bool = True,
        pace: tuple[float, float] | None = None,
        share: float = 1.0,
    ) -> float:
        """A trial runs a few `passes` and no update. `share` is each batch's size, against the profiled one's."""
        basis, update, machine = self._basis, self._update(), self._basis.machine
        times, passes = self._times(pace, share), passes or self._passes()
        copied = update.away + self._parked_bytes()
        stalls = self._parked and self._parking().exposed / machine.one_way
        times = times._replace(
            forward=times.forward + stalls, backward=times.backward + stalls, device=times.device + 2 * stalls
        )
        forward = _together(times.forward, copied / machine.one_way)
        backward = _together(times.backward, copied / machine.one_way)
        host, device = update.host_seconds + update.hook_seconds * self._in_backward, update.device_seconds * updating
        host *= self._timed_basis().clock.update_pace * updating
        streamed = (update.streamed + update.away_trained) * updating
        if self._in_backward:
            last = update.streamed_last * updating
            total = machine.overlap(
                times.backward + device, times.host + host - forward if machine.asynchronous else host
            )
            total = forward + _together(total, (streamed + copied - last) / machine.link) + last / machine.link
            total += (forward + backward) * (basis.job.clip_norm is not None)
        else:
            later = max(machine.overlap(times.device, times.host), 2 * copied / machine.one_way)
            summing = (3 * passes - 2 - (not machine.asynchronous)) * basis.profile.gradient_bytes / machine.bandwidth
            total = forward + backward + (passes - 1) * later + summing
            total += (2 * passes - 1 + updating) * update.away_trained / machine.one_way
            # The host queues the update while the device is still in the backward pass.
            lead = max(0, total - passes * times.host) * machine.asynchronous
            total += _together(machine.overlap(device, host - lead), streamed / machine.link)
        if self._spread and updating:  # Gradients travel beside the last backward pass, and new weights alone.
            alone = basis.traffic.seconds * self._keeping.sharded * _SHARDED_TRAFFIC
            shards = basis.shards(self._keeping)
            total += _together(backward, basis.traffic.seconds - alone + shards.seconds) - backward
            total += alone * (1 - shards.share) + _together(forward, shards.seconds) - forward
            both = forward + backward
            total += (passes - 1) * (_together(both, 2 * shards.seconds) - both)
            total += (passes > 1) * 2 * passes * shards.elsewhere_trained / machine.one_way * machine.asynchronous
        total += _DRAG * (streamed + copied) / machine.link
        return total * self.time_factor * machine.slowdown(basis.compute_dtype)


def _together(compute: float, copies: float) -> float:
    return (compute**_OVERLAP + copies**_OVERLAP) ** (1 / _OVERLAP) if copies else compute
