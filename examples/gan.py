"""A Wasserstein GAN with a gradient penalty learns where a cloud of points lies, on the CPU."""

import torch
from torch import Tensor, nn

from lean_trainer import Trainer

CENTRE = torch.tensor([3.0, -2.0])


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


class Gan(Trainer):
    def configure_optimizer(self) -> dict[str, torch.optim.Optimizer]:
        rates = {"critic": 2e-2, "generator": 1e-2}
        return {name: torch.optim.Adam(self.model[name].parameters(), lr, (0.0, 0.9)) for name, lr in rates.items()}

    def choose_phases(self, names: list[str]) -> list[str]:
        """The critic trains on every batch, and the generator on every third."""
        return names if self.state.step % 3 == 2 else ["critic"]

    def compute_loss(self, real: Tensor, phase: str) -> Tensor | dict[str, Tensor]:
        critic, fake = self.model.critic, self.model.generator(torch.randn_like(real))
        if phase == "generator":
            return -critic(fake).mean()
        mixed = fake.lerp(real, torch.rand(len(real), 1, device=self.device)).requires_grad_()
        (slope,) = self.grad(critic(mixed).sum(), mixed)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return {"loss": critic(fake).mean() - critic(real).mean() + penalty, "penalty": penalty}


@torch.no_grad()
def distance(generator: nn.Module) -> float:
    return float((generator(torch.randn(4096, 2)).mean(dim=0) - CENTRE).norm())


torch.manual_seed(0)
model = nn.ModuleDict({"generator": network(2), "critic": network(1)})
batches = [CENTRE + 0.5 * torch.randn(128, 2) for _ in range(240)]

before = distance(model.generator)
trainer = Gan(model, scheduler={"generator": "linear"}, device="cpu")
result = trainer.fit(batches)
after = distance(model.generator)

print(f"\nThe generated points' centre was {before:.2f} from the real one, and is now {after:.2f} from it.")
print(trainer.state.metrics)
