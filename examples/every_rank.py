"""GPU 0 holds gigabytes more than the others if each rank loads a file onto the GPU that it was saved from.

Start this with: torchrun --nproc_per_node=2 examples/every_rank.py
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from baseline import plain_loop, size, start
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lean_trainer import Trainer

full, device = start(__doc__)
width, depth, budget = (4096, 16, "4.5GB") if full else (128, 8, "1.8MB")
if "RANK" not in os.environ:
    sys.exit(f"This example needs a launcher: torchrun --nproc_per_node=2 {sys.argv[0]}")


def network() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(model(x), y)


def gathered(value: object) -> list:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


# Only the plain loop needs this. NCCL refuses ranks that share a GPU.
own_gpu = full and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
dist.init_process_group("nccl" if own_gpu else "gloo")

with tempfile.TemporaryDirectory() as folder:
    path = Path(gathered(folder)[0], "weights.pt")
    if dist.get_rank() == 0:
        with device:
            torch.save(network().state_dict(), path)
    gathered("saved")
    with torch.device("meta"):
        model = network()
    # Without map_location, every rank would put these weights on GPU 0, and a CUDA context with them.
    model.load_state_dict(torch.load(path, map_location="cpu"), assign=True)
    gathered("loaded")

torch.manual_seed(dist.get_rank())
batches = [(torch.randn(4, width), torch.randn(4, width))] * 2
adamw = partial(torch.optim.AdamW, lr=1e-4)
ddp = partial(DistributedDataParallel, init_sync=False)  # All ranks have loaded the same weights.

plain = gathered(plain_loop(model, batches, loss, adamw, device, wrap=ddp))
trainer = Trainer(model, budget, optimizer=adamw, fidelity="exact", device=device)
result = trainer.fit(batches)

if trainer.rank == 0:
    print(f"\n{'':<9}  {'plain DDP':>10}  {'Trainer':>10}")
    for rank, (run, peak) in enumerate(zip(plain, result.peak_bytes_by_rank, strict=True)):
        print(f"{f'rank {rank}':<9}  {size(run.peak_bytes):>10}  {size(peak):>10}")
    print(f"last loss  {sum(run.losses[-1] for run in plain) / len(plain):>10.5f}  {result.losses[-1]:>10.5f}")
    print(f"\n{result.memory}")
dist.barrier()  # gloo's threads must let go of the last message before Python exits.
dist.destroy_process_group()
