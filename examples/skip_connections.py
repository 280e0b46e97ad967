"""The same deep network with and without skip connections, in a plain loop.

    python examples/skip_connections.py && tensorboard --logdir runs

Without them, the gradient is orders of magnitude apart between the first block and the last, and
the loss surface is rough. With them, both are even.
"""

import argparse
from functools import partial

import torch
from torch import Tensor, nn

import trl_lens

WIDTH, DEPTH = 32, 40


class Block(nn.Module):
    def __init__(self, skip: bool) -> None:
        super().__init__()
        self.skip = skip
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.down(torch.tanh(2 * self.up(self.norm(x))))
        return x + branch if self.skip else branch


def spirals(points: int) -> tuple[Tensor, Tensor]:
    """Two arms, wound around each other."""
    radius, arm = torch.rand(points), torch.randint(2, (points,))
    angle = 7 * radius + torch.pi * arm
    return 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


def train(skip: bool, steps: int) -> None:
    torch.manual_seed(0)
    blocks = (Block(skip) for _ in range(DEPTH))
    model = nn.Sequential(nn.Linear(2, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def loss_of(batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    folder = f"runs/{'with' if skip else 'without'}_skips"
    with trl_lens.Lens(model, optimizer, save_path=folder, probe_batch=spirals(256)) as lens:
        for _ in range(steps):
            batch = spirals(128)
            loss = loss_of(batch)
            loss.backward()
            lens.after_backward(loss, replay=partial(loss_of, batch))
            optimizer.step()
            optimizer.zero_grad()
            lens.after_step()

    run = trl_lens.read(folder)["."]
    flow = run.table("residuals").query("branch == 'block' and step == 1")["grad_norm"]
    roughness = run.table("fidelity").query("plane == 'path'")["error"].iloc[-1]
    print(
        f"{folder}: final loss {loss.item():.3f}; at the start, the gradient after the first block "
        f"is {flow.iloc[0] / flow.iloc[-1]:.3g} times that after the last; a smooth surface fits "
        f"the loss to within {roughness:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    for skip in (True, False):
        train(skip, parser.parse_args().steps)


if __name__ == "__main__":
    main()
