"""The processes of a run, and the messages through which they stay in step.

Every message is one `all_gather` on the host. So a rank that fails can say so in place of whatever the others
expect next, and none is left waiting. In the same way a rank can ask for weights at any time.
"""

import atexit
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lean_trainer import _torch
from lean_trainer._errors import summary
from lean_trainer._world.errands import Errands
from lean_trainer._world.launch import TIMEOUT_VARIABLE, is_launched, timeout

_RETRY, _STOP, _REQUEST = "retry", "stop", "request"
_PROBE_BYTES = {"cpu": 1 << 20, "cuda": 1 << 25}


class RankFailure(RuntimeError):
    """Another rank has stopped, and all know it."""


class Setback(Exception):
    """A step has failed on some rank, and all go back to try it again."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(str(cause))
        self.cause = cause


class World:
    """A lone process. It has the interface of several, so that the loop need not ask."""

    rank, size = 0, 1
    #: The ranks on this machine, with this one.
    neighbours = 1
    #: Whether gradients go through a process group, even one of a single rank.
    joined = False
    #: The seconds that a sum over the ranks takes to start, and its bytes a second.
    latency, bandwidth = 0.0, math.inf

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, topic: str, message: Any = None) -> list[Any]:
        """Each rank's message. All must be at the same `topic`."""
        return [message]

    def agree_on(self, error: BaseException) -> BaseException:
        """Tells the others that this rank's step has failed. Returns the cause that all then act on."""
        return error

    @contextmanager
    def together(self, serve: Callable[[list[Any]], None] | None = None) -> Iterator[None]:
        """An error inside stops the other ranks too. Every rank calls `serve` with the requests that any makes."""
        yield

    def leave_to_leader(self, what: str, work: Callable[[], None]) -> None:
        """Any other rank that calls this waits for rank 0's work, but none has to call it."""
        work()


class Group(World):
    joined = True

    def __init__(self, device: torch.device) -> None:
        self.neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        shared = device.type == "cuda" and self.neighbours > torch.cuda.device_count()
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() and not shared else "gloo"
        if not dist.is_initialized():
            dist.init_process_group(backend, timeout=timeout())
            atexit.register(_leave)
        elif backend == "nccl" and "nccl" not in dist.get_backend():
            backend = "gloo"
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), device
        self._messages: Any = dist.new_group(backend="gloo", timeout=timeout())
        self._tensors: Any = dist.new_group(backend=backend, timeout=timeout())
        self._reduces_in_place = backend == "nccl" or device.type == "cpu"
        self._told = self._broken = False
        self._serve: Callable[[list[Any]], None] | None = None
        self._errands = Errands()
        #: The same on all ranks at the same point of a program.
        self._exchanges = 0
        self.latency, self.bandwidth = self._measure()
        atexit.register(self._let_go)

    def _let_go(self) -> None:
        """A gloo thread that outlives the interpreter aborts the process when it frees its last message."""
        self._messages = self._tensors = None
        _groups.clear()

    def gather(self, topic: str, message: Any = None) -> list[Any]:
        messages = self._exchange(topic, message)
        if causes := [cause for kind, cause in messages if kind == _RETRY]:
            raise Setback(_rebuilt(*causes[0]))
        if len(topics := {kind for kind, _ in messages}) > 1:
            self._told = True
            raise RankFailure(
                f"The ranks are at different points: {', '.join(sorted(topics))}. Every rank must make the same "
                "calls of fit, plan and evaluate, also from hooks."
            )
        return [content for _, content in messages]

    def agree_on(self, error: BaseException) -> BaseException:
        if isinstance(error, Setback):
            return error.cause
        messages = self._exchange(_RETRY, (type(error), tuple(map(str, error.args)), vars(error)))
        return _rebuilt(*next(cause for kind, cause in messages if kind == _RETRY))

    @contextmanager
    def together(self, serve: Callable[[list[Any]], None] | None = None) -> Iterator[None]:
        before, self._serve, self._told = self._serve, serve or self._serve, False
        try:
            yield
        except BaseException as error:
            if not self._told:
                with suppress(RankFailure):
                    self._exchange(_STOP, summary(error))
            if serve and not self._broken:  # The others need this rank's weights to put their models together.
                with suppress(RankFailure):
                    self._exchange("leaving", None)
            raise
        finally:
            self._serve = before

    def leave_to_leader(self, what: str, work: Callable[[], None]) -> None:
        if self.leads:
            self._errands.run(self._exchanges, what, work)
        else:
            self._errands.wait_for(self._exchanges, what)

    def request(self, wish: Any) -> None:
        """Returns once it has been served. The others do that at their next message, whatever it is about."""
        if self._broken:
            raise RankFailure("Another rank has died.")
        self._round(_REQUEST, wish)

    def _round(self, topic: str, message: Any) -> list[tuple[str, Any]] | None:
        """None if it was spent on requests."""
        messages: list[Any] = [None] * self.size
        with self._answered(), _torch.unobserved():
            dist.all_gather_object(messages, (topic, message), self._messages)
        if requests := [wish for kind, wish in messages if kind == _REQUEST]:
            assert self._serve is not None, "weights are asked for only inside a fit"
            self._serve(requests)
        return None if requests else messages

    def _exchange(self, topic: str, message: Any) -> list[tuple[str, Any]]:
        while (messages := self._round(topic, message)) is None:
            pass
        self._exchanges += 1
        for rank, (kind, text) in enumerate(messages):
            if kind == _STOP:
                self._told = True
                raise RankFailure(f"Rank {rank} has stopped ({text}), so rank {self.rank} stops too.")
        return messages

    @contextmanager
    def _answered(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._told = self._broken = True
            raise RankFailure(
                f"Another rank has died, or has not answered in {timeout().total_seconds():.0f} s, or the link has "
                f"failed, so rank {self.rank} stops ({summary(error)}). Resume from the last checkpoint. "
                f"{TIMEOUT_VARIABLE} sets the time to wait."
            ) from error

    def add_up(self, tensor: Tensor, *, on: int | None) -> Any:
        """Starts a sum on one rank, or on all. `wait` takes what it returns."""
        with self._answered(), _torch.unobserved():
            if on is None or not self._reduces_in_place:  # gloo promises only this sum for a card's tensors.
                return dist.all_reduce(tensor, group=self._tensors, async_op=True)
            return dist.reduce(tensor, on, group=self._tensors, async_op=True)

    def spread(self, tensor: Tensor, source: int) -> Any:
        with self._answered(), _torch.unobserved():
            return dist.broadcast(tensor, source, group=self._tensors, async_op=True)

    def wait(self, work: Any) -> None:
        with self._answered():
            work.wait()

    def _measure(self) -> tuple[float, float]:
        """The seconds that a sum takes to start, and its bytes a second, on the slowest rank."""
        device, size = torch.get_device_module(self.device), _PROBE_BYTES[self.device.type]
        probe, times = torch.zeros(size // 4, dtype=torch.float32, device=self.device), []
        for tensor in (probe, probe[:1], probe):
            device.synchronize(self.device)
            self.gather("measuring")
            start = time.perf_counter()
            self.wait(self.add_up(tensor, on=None))
            device.synchronize(self.device)
            times.append(time.perf_counter() - start)
        small, large = map(max, zip(*self.gather("measured", times[1:]), strict=True))
        return small, size / max(large - small, large / 2)


def _rebuilt(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


_groups: dict[tuple[torch.device, object], Group] = {}


def world_on(device: torch.device, *, even_alone: bool) -> World:
    """A single launched process needs no group, unless it asks for a strategy that does."""
    if not is_launched():
        return World()
    if (dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])) == 1 and not even_alone:
        return World()
    if (device, dist.group.WORLD) not in _groups:
        group = Group(device)
        _groups[device, dist.group.WORLD] = group
    return _groups[device, dist.group.WORLD]
