"""Llama validates, keeps an average, saves and resumes: does the budget hold, and is it the same run?"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from driver import watching
from weights import build_quickly
from workloads import WORKLOADS, text

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from lean_trainer import Trainer
from lean_trainer.callbacks import EMA, Callback, SaveCheckpoints

STEPS = 4


class Stamps(Callback):
    def on_step_end(self, trainer: Trainer) -> None:
        self._stamp(f"step {trainer.state.step}")

    def on_validation_end(self, trainer: Trainer) -> None:
        self._stamp("validation")

    def on_fit_start(self, trainer: Trainer) -> None:
        self._last = time.perf_counter()

    def on_fit_end(self, trainer: Trainer) -> None:
        self._stamp("end")

    def _stamp(self, what: str) -> None:
        torch.cuda.synchronize()
        print(f"{what}: after {time.perf_counter() - self._last:.2f} s")
        self._last = time.perf_counter()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="12GB")
    parser.add_argument("--folder", type=Path, help="where 25 GB of temporary files may go")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    loader, held_out = [text(8, 2048, 128256)] * 2 * STEPS, [text(32, 4096, 128256)]

    def trainer(*callbacks: Callback) -> Trainer:
        model = build_quickly(WORKLOADS["llama"].model)
        return Trainer(model, arguments.budget, fidelity="standard", callbacks=[EMA(), Stamps(), *callbacks])

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, watching(os.getpid()) as readings:
        first = trainer(SaveCheckpoints(folder))
        first.fit(loader, held_out, steps=STEPS)
        first.callbacks.pop()
        expected = first.fit(loader, steps=STEPS).losses
        first.model.cpu()
        del first
        second = trainer()
        losses = second.fit(loader, held_out, resume=folder).losses
        size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        figures, logits = second.evaluate(held_out), next(second.predict([text(2, 2048, 128256)])).logits
        second.save(Path(folder) / "model")
    error = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, expected, strict=True))
    print(
        f"checkpoint {size / 1e9:.1f} GB; resumed losses within {error:.1e}; "
        f"val_loss {second.state.metrics['val_loss']:.4f} "
        f"and {figures['loss']:.4f} afterwards; logits {tuple(logits.shape)}; "
        f"driver's peak {max(readings) / 1e9:.2f} GB of {second.budget / 1e9:.2f} GB"
    )
    return int(error > 1e-2 or max(readings) > second.budget)


if __name__ == "__main__":
    sys.exit(main())
