"""The optimizer that replaces the user's when its state does not fit: with factored state, or with none."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

#: The peak learning rate in place of one that was not chosen for Adam.
_SAFE_LR = 1e-3
_DECAY = 0.8
_TINY = 1e-30


class Normalized(Optimizer):
    """Divides the gradient by a rank-one estimate of its size, as Adafactor does (Shazeer and Stern, 2018).

    With `remember`, the estimate is a running average, kept as one number a row and one a column.
    Without, it comes from the current gradient and there is no state.

    `torch.optim.Adafactor` does not serve here: its rate is relative to each weight's size, so the user's
    rate and schedule would not carry over, and it saves nothing on 1x1 kernels.

    It shares the parameter groups of the optimizer that it replaces, so that one's scheduler still works.
    """

    def __init__(self, replaced: Optimizer, *, remember: bool) -> None:
        super().__init__([{"params": group["params"]} for group in replaced.param_groups], {})
        self.param_groups = replaced.param_groups
        self.defaults = dict(replaced.defaults)
        self.remember = remember
        # Updates are about one rate long, as Adam's are. A rate chosen for SGD means something else.
        top = max(float(group.get("initial_lr", group.get("lr")) or 0) for group in self.param_groups)
        self.lr_factor = 1.0 if "betas" in self.param_groups[0] or not top else _SAFE_LR / top

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"remember": self.remember, "lr_factor": self.lr_factor}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps the groups shared, where torch would make new ones."""
        shared = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(shared, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = shared

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            lr = _SAFE_LR if group.get("lr") is None else float(group["lr"]) * self.lr_factor
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel():
                    update = self._direction(parameter.grad, self.state[parameter] if self.remember else {})
                    parameter.mul_(1 - lr * group.get("weight_decay", 0))
                    parameter.add_(update.view(parameter.shape), alpha=lr if group.get("maximize") else -lr)
        return loss

    @staticmethod
    def _direction(grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["step"] = state.get("step", 0) + 1

        def running(name: str, square: Tensor) -> Tensor:
            if name in state:
                return state[name].lerp_(square, state["step"] ** -_DECAY)
            return state.setdefault(name, square)

        if grad.ndim < 2:
            update = grad / running("square", grad.abs().square_()).add(_TINY).sqrt_()
        else:
            matrix = grad.reshape(len(grad), -1)
            rows = running("rows", torch.linalg.vector_norm(matrix, dim=1, keepdim=True).square_())
            columns = running("columns", torch.linalg.vector_norm(matrix, dim=0, keepdim=True).square_())
            update = matrix * (rows + _TINY).rsqrt_()
            update.mul_((columns / (columns.sum() + _TINY) + _TINY).rsqrt_())
        size = torch.linalg.vector_norm(update) / update.numel() ** 0.5
        return update.div_(size.clamp_(min=1))
