"""The predicted peak and time of one candidate plan."""

from dataclasses import dataclass, field

from lean_trainer._optim.layout import StatePlacement
from lean_trainer._planner.costs.profile import Block, Gradients, Offloading
from lean_trainer._planner.costs.profiled_step import ProfiledStep
from lean_trainer._planner.costs.time_model import Times, cpu_update_rate
from lean_trainer._planner.costs.update import Traffic, Update
from lean_trainer._step.optimizer_state import Replacement
from lean_trainer._step.setup import FP32_SUM_PASSES, Sharding

#: Graphs keep a pool of their own, which the rest of the step cannot use.
_POOL_FACTOR = 1.1
#: The higher this power, the better copies and compute are taken to hide each other.
_OVERLAP = 9
#: The share of a hidden copy's time that the step loses all the same.
_DRAG = 0.06
#: The further share that a backward pass loses to an offloaded update beside it, which no trial runs. It is more
#: with the leanest bucketing, where fewer gradients may wait for their state.
_UPDATE_DRAG, _LEAN_UPDATE_DRAG = 0.15, 0.3
#: The CPU's update and the link share the host's memory, so each takes this much longer while the other works.
_CONTENTION = 0.27
_BURSTS = 1.2


@dataclass(kw_only=True)
class Cost:
    """What a plan would take. `Strategy.estimate` edits it."""

    #: Bytes added to the peak, or taken off it if negative.
    extra_bytes: int = 0
    #: The share of the forward and backward pass's memory that remains.
    activation_factor: float = 1.0
    #: By how much the step is longer.
    time_factor: float = 1.0


@dataclass
class PlanCost(Cost):
    """With what only the built-in strategies edit, and the peak and the time that follow."""

    profiled: ProfiledStep
    microbatch_rows: int | None = None
    recomputed: tuple[Block, ...] = ()
    #: How many bytes of a pass's saved tensors may wait on the host.
    activation_quota: float = 0.0
    in_backward: bool = False
    spread: bool = False
    sharding: Sharding | None = None
    placement: StatePlacement = field(default_factory=StatePlacement)
    replacement: Replacement | None = None
    bucketing: int = 0
    #: By how much the search thinks less of the plan than its time says.
    aversion: float = 1.0

    def microbatches(self, rows: int | None = None) -> tuple[int, float]:
        """Their number, and the largest one's share of the rows."""
        rows = self.profiled.rows if rows is None else max(1, rows)
        count = -(-rows // (self.microbatch_rows or rows))
        return count, -(-rows // count) / rows

    def passes(self) -> int:
        return self.microbatches()[0] * self.profiled.job.options.accumulate

    def update(self) -> Update:
        return self.profiled.update(self.replacement, self.bucketing, self.placement)

    def standing_bytes(self) -> int:
        update = self.update()
        own = (
            self.profiled.foreign_bytes
            + self.profiled.weight_bytes
            - update.offloaded_weights
            + max(self._region_bytes(), update.window)
            + update.resident
        )
        return own + self.summed_bytes() + (self.traffic().buffer_bytes if self.spread else 0)

    def _region_bytes(self) -> int:
        profiled, weights = self.profiled, self.placement.offloaded_weights
        return profiled.region_bytes(profiled.mode, weights) if profiled.mode and weights else 0

    def fetched_bytes(self) -> tuple[int, int]:
        """What the offloaded weights that are in use add to the forward and to the backward pass."""
        update, region = self.update(), self._region_bytes()
        oversized = self._peaks(update.oversized)[1] - self._peaks()[1] if update.oversized else 0
        return max(region, update.offloaded_largest), max(region, 2 * update.window, oversized)

    def _peaks(self, fetched: tuple[int, ...] = ()) -> tuple[int, int]:
        share, resident = self.microbatches()[1], self.kept_gradients()
        return self.profiled.profile.peaks(
            self.recomputed, share, self.gradients(), self.activation_quota, resident, fetched
        )

    def traffic(self) -> Traffic:
        return self.profiled.traffic(self.sharding)

    def summed_bytes(self) -> int:
        """Among ranks, the gradients have a place of their own for the whole run."""
        in_fp32 = self.profiled.half_gradient_bytes * (self.passes() >= FP32_SUM_PASSES)
        return (self.profiled.profile.gradient_bytes + in_fp32) * self.spread

    def gathered_bytes(self) -> tuple[int, int]:
        """What sharded weights add to the forward and to the backward pass."""
        return (self.traffic().forward_bytes, self.traffic().backward_bytes) if self.sharding else (0, 0)

    def gradients(self) -> Gradients:
        return "freed" if self.in_backward or self.spread else "present" if self.passes() > 1 else "arriving"

    def kept_gradients(self) -> float:
        """The share of the gradients that the passes leave on the device."""
        return 0 if self.spread else 1 - self.update().offloaded_trained / max(1, self.profiled.profile.gradient_bytes)

    def after_backward_bytes(self) -> int:
        """The update's gradients and temporaries."""
        return self.update().temporaries if self.spread else self.update().after_backward

    def floor_bytes(self) -> int:
        """The least that the plan takes even between steps."""
        profiled = self.profiled
        # On the CPU each weight is handed back in the same memory, with the byte that compensation has saved.
        regained = profiled.half_gradient_bytes // 2 if self.placement.compensated and profiled.hand_back_bytes else 0
        return self.standing_bytes() + max(
            0, profiled.hand_back_bytes + regained + profiled.regathered_bytes - self.summed_bytes()
        )

    def peak_bytes(self) -> int:
        profiled, update, passes = self.profiled, self.update(), self.passes()
        peaks, fetched = self._peaks(), self.fetched_bytes()
        factor = self.activation_factor * (_POOL_FACTOR if "replayed" in profiled.mode else 1)
        forward, backward = factor * peaks[0] + fetched[0], factor * peaks[1] + fetched[1]
        gathered = self.gathered_bytes()
        forward, backward = forward + gathered[0], backward + gathered[1]
        # A region's gradients come all at once, and a graph's pass through two more buffers.
        backward += profiled.region_gradient_bytes * (
            (self.gradients() != "arriving") + 2 * ("replayed" in profiled.mode)
        )
        if self.in_backward:
            transient = max(forward, backward + update.in_backward)
        else:
            transient = max(forward, backward, self.after_backward_bytes())
            transient += self.kept_gradients() * profiled.half_gradient_bytes * (passes >= FP32_SUM_PASSES)
        transient += profiled.static_buffer_bytes * self.microbatches()[1]
        transient += transient * profiled.job.meter.waste + profiled.job.meter.waste_bytes
        transient += profiled.prefetch_bytes * (self.microbatch_rows is None)
        return max(self.floor_bytes(), int(self.standing_bytes() + transient + self.extra_bytes + profiled.correction))

    def offloaded_activations(self) -> Offloading:
        return self.profiled.profile.offloading(self.recomputed, self.microbatches()[1], self.activation_quota)

    def offloaded_activation_bytes(self) -> float:
        return self.activation_quota and self.offloaded_activations().total

    def host_bytes(self) -> int:
        """For a plan that offloads. After the fit, all state waits there, and the model too if the GPU is small."""
        profiled, update = self.profiled, self.update()
        summed = update.offloaded_trained * (not (self.in_backward or self.spread))
        gradients = (summed + update.cpu_buffers) * (1 + (self.passes() >= FP32_SUM_PASSES))
        during = update.streamed + update.offloaded_weights + gradients + self.offloaded_activation_bytes()
        # A plan that exceeds the budget would run in a larger one.
        whole = profiled.arrived_bytes + profiled.foreign_bytes
        model = profiled.arrived_bytes * (whole > profiled.job.meter.room and whole > self.peak_bytes())
        masters = profiled.half_gradient_bytes // (1 + self.placement.compensated)
        return int(during and max(during, update.streamed + update.resident - masters + model))

    def times(self, pace: tuple[float, float] | None = None, share: float = 1.0) -> Times:
        return self.timed_basis().time_model.times(self.recomputed, share / self.microbatches()[0], pace)

    def link_seconds(self) -> float:
        """How long a step keeps the link busy, whether compute hides that or not."""
        update = self.update()
        copied = 2 * self.passes() * (update.offloaded_weights + self.offloaded_activation_bytes())
        return (update.streamed + update.offloaded_trained - update.cpu_spared + copied) / self.profiled.rates.link

    def timed_basis(self) -> ProfiledStep:
        profiled = self.profiled
        return (
            profiled.unreplayed
            if profiled.unreplayed and self.recomputed and not profiled.replays_recomputed
            else profiled
        )

    def seconds(
        self,
        *,
        passes: int | None = None,
        updating: bool = True,
        pace: tuple[float, float] | None = None,
        share: float = 1.0,
    ) -> float:
        """A trial runs a few `passes` and no update. `share` is each batch's size, against the profiled one's."""
        profiled, update, rates = self.profiled, self.update(), self.profiled.rates
        times, passes = self.times(pace, share), passes or self.passes()
        copied = update.offloaded_weights + self.offloaded_activation_bytes()
        stalls = self.activation_quota and self.offloaded_activations().exposed / rates.one_way
        forward = _together(times.forward + stalls, copied / rates.one_way)
        backward = _together(times.backward + stalls, copied / rates.one_way)
        host, device = update.host_seconds + update.hook_seconds * self.in_backward, update.device_seconds * updating
        host *= self.timed_basis().time_model.update_pace * updating
        streamed = (update.streamed + update.offloaded_trained - update.cpu_spared) * updating
        on_cpu = update.cpu_elements and updating * update.cpu_elements / cpu_update_rate()
        if self.in_backward:
            last = update.streamed_last * updating
            queueing = times.host + host - forward if rates.asynchronous else host
            total = rates.overlap(times.backward + stalls + device, queueing)
            # Gradients come in bursts, and the link and the CPU idle between them.
            updates = _BURSTS * _contending((streamed + copied) / rates.link, on_cpu)
            tail = last / max(1, update.streamed + update.offloaded_trained + copied)
            total = forward + _together(total, (1 - tail) * updates) + tail * updates
            drag = _LEAN_UPDATE_DRAG if self.bucketing == 2 else _UPDATE_DRAG
            total += drag * min(backward, _contending(streamed / rates.link, on_cpu))
            total += (forward + backward) * (profiled.job.options.clip_norm is not None)
        else:
            later = max(rates.overlap(times.device + 2 * stalls, times.host), 2 * copied / rates.one_way)
            summing = (3 * passes - 2 - (not rates.asynchronous)) * profiled.profile.gradient_bytes / rates.bandwidth
            total = forward + backward + (passes - 1) * later + summing
            total += (2 * passes - 1 + updating) * update.offloaded_trained / rates.one_way
            # The host queues the update while the device is still in the backward pass.
            lead = max(0, total - passes * times.host) * rates.asynchronous
            total += _together(rates.overlap(device, host - lead), _contending(streamed / rates.link, on_cpu))
        if self.spread and updating:  # DDP works beside the last backward pass, and FSDP2 beside every pass.
            traffic, regathers = self.traffic(), bool(self.sharding and self.sharding.reshard)
            exposed = _together(backward, traffic.seconds + traffic.gather_seconds * regathers) - backward
            exposed += _together(forward, traffic.gather_seconds) - forward
            total += exposed * (passes if self.sharding else 1)
        total += _DRAG * (streamed + copied) / rates.link
        return total * self.time_factor * rates.slowdown(profiled.compute_dtype)


def _contending(copies: float, on_cpu: float) -> float:
    return max(copies, on_cpu) + _CONTENTION * min(copies, on_cpu)


def _together(compute: float, copies: float) -> float:
    return (compute**_OVERLAP + copies**_OVERLAP) ** (1 / _OVERLAP) if copies else compute
