"""fp32 AdamW for bf16 weights, inside backward, with most of its state streamed from the host."""

import contextlib
import functools
import itertools
import mmap

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_SLICE, _LANES = 1 << 23, 6
#: Smaller tensors stay on the GPU, since a trip would cost more than their state does.
_SMALL = 1 << 19
_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01, "amsgrad": False, "maximize": False}


class StreamedAdamW:
    """Moves the model to the GPU. The first parameters keep their state there, since backward reaches them last."""

    def __init__(self, model: nn.Module, lr: float, resident_bytes: float) -> None:
        self._lr = lr
        # Each lane is a stream with a buffer: one uploads while another downloads.
        self._lanes = [(torch.cuda.Stream(), torch.empty(4 * _SLICE, device="cuda")) for _ in range(_LANES)]
        self._turns = itertools.cycle(self._lanes)
        parameters = list(model.parameters())
        ends = itertools.accumulate(12 * p.numel() for p in parameters)
        streamed = {p for p, end in zip(parameters, ends, strict=True) if end > resident_bytes and p.numel() > _SMALL}
        pool = _page_locked(3 * sum(p.numel() for p in streamed))
        for parameter in parameters:
            slices = []
            for master in parameter.data.view(-1).split(_SLICE):
                if parameter in streamed:
                    state, pool = pool[: 3 * len(master)].view(3, -1), pool[3 * len(master) :]
                else:
                    state = torch.zeros(3, len(master), device="cuda")
                state[0].copy_(master)
                slices.append((state, torch.zeros((), device="cuda")))
            parameter.data = parameter.data.bfloat16().cuda()
            parameter.register_post_accumulate_grad_hook(functools.partial(self._update, slices, parameter in streamed))
        model.cuda()

    def wait(self) -> None:
        """The next forward pass must see every update."""
        for stream, _ in self._lanes:
            torch.cuda.current_stream().wait_stream(stream)

    @torch.no_grad()
    def _update(self, slices: list[tuple[Tensor, Tensor]], streamed: bool, parameter: Tensor) -> None:
        weights, grads = (tensor.view(-1).split(_SLICE) for tensor in (parameter.data, parameter.grad))
        main = torch.cuda.current_stream()
        for (state, step), weight, grad in zip(slices, weights, grads, strict=True):
            if not streamed:
                self._apply(state, step, weight, grad.float())
                continue
            stream, buffer = next(self._turns)
            staged = buffer[: 4 * len(weight)].view(4, -1)
            main.wait_stream(stream)  # Holding backward up here keeps gradients from piling up.
            staged[3].copy_(grad)
            with torch.cuda.stream(stream):
                staged[:3].copy_(state, non_blocking=True)
                stream.wait_stream(main)
                self._apply(staged[:3], step, weight, staged[3])
                state.copy_(staged[:3], non_blocking=True)
        parameter.grad = None

    def _apply(self, state: Tensor, step: Tensor, weight: Tensor, grad: Tensor) -> None:
        master, mean, square = state
        adamw([master], [grad], [mean], [square], [], [step], fused=True, lr=self._lr, **_DEFAULTS)
        weight.copy_(master)


def _page_locked(elements: int) -> Tensor:
    """Zeros in one pool. `pin_memory=True` is slower, and rounds sizes up to a power of two."""
    pages = mmap.mmap(-1, 4 * max(elements, 1), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    pool = torch.frombuffer(pages, dtype=torch.float32).zero_()  # Every core helps to fault the pages in.
    if int(torch.cuda.cudart().cudaHostRegister(pool.data_ptr(), pool.nbytes, 0)) != 0:
        raise MemoryError("The host could not lock the optimizer's state.")
    return pool
