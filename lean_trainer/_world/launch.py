"""What the launcher has told this process."""

import datetime
import os

import torch
import torch.distributed as dist

TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT = "LEAN_TRAINER_TIMEOUT", 600


def is_launched() -> bool:
    return dist.is_available() and (dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys())


def own_card() -> int | None:
    """The card that the launcher means for this process. More ranks than cards share them."""
    return (
        int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        if is_launched() and "LOCAL_RANK" in os.environ
        else None
    )


def timeout() -> datetime.timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{TIMEOUT_VARIABLE}={text!r} must be a whole number of seconds.")
    return datetime.timedelta(seconds=int(text))
