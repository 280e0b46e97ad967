"""Does the `curvature` table show the edge of stability where theory puts it?

    python -m benchmarks.edge_of_stability

With full batches, sharpness rises to the edge of stability and stays there: learning rate times
sharpness is 2 for gradient descent, and 38 for Adam on the preconditioned Hessian (Cohen et al.
2021, 2022). The network is 1-100-1 with tanh, fitted to a Chebyshev polynomial at 20 points.
"""

import tempfile
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import trl_lens

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

OPTIMIZERS: dict[str, MakeOptimizer] = {
    "Gradient descent, rate 0.08": lambda weights: torch.optim.SGD(weights, lr=0.08),
    "Adam, rate 0.003": lambda weights: torch.optim.Adam(weights, lr=3e-3),
}
STEPS, PROBES, SEEDS = 8000, 8, 3


def readings(make_optimizer: MakeOptimizer, seed: int) -> tuple[list[float], float]:
    """The table's `stability` at even intervals of the run's second half, and its limit."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 100), nn.Tanh(), nn.Linear(100, 1))
    optimizer = make_optimizer(model.parameters())
    x = torch.linspace(-1, 1, 20)[:, None]

    def loss() -> Tensor:
        error: Tensor = model(x) - (16 * x**5 - 20 * x**3 + 5 * x)
        return error.square().mean() / 2

    found = []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        (value := loss()).backward()
        if step <= STEPS // 2 or step % (STEPS // 2 // PROBES):
            optimizer.step()
            continue
        # A run of one step, since curvature is always measured at a run's end.
        with tempfile.TemporaryDirectory() as folder:
            with trl_lens.Lens(model, optimizer, save_path=folder, blocks="{layer}") as lens:
                lens.after_backward(value, replay=loss)
                optimizer.step()
                lens.after_step()
            row = trl_lens.read(folder)["."].table("curvature").iloc[-1]
        found.append(row["stability"])
    return found, row["stability_limit"]


def main() -> None:
    print("| Optimiser | Edge | Median | Middle half | Readings |\n|---|---|---|---|---|")
    for name, make_optimizer in OPTIMIZERS.items():
        runs = [readings(make_optimizer, seed) for seed in range(SEEDS)]
        values = torch.tensor([value for found, _ in runs for value in found]).float()
        low, median, high = values.quantile(torch.tensor([0.25, 0.5, 0.75]))
        print(
            f"| {name} | {runs[0][1]:.0f} | {median:.3g} | {low:.3g} to {high:.3g} "
            f"| {len(values)} |"
        )


if __name__ == "__main__":
    main()
