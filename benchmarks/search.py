"""Does a sweep come near a full grid's best, on a fraction of its steps?

    python -m benchmarks.search PREFERENCES.jsonl

Each seed has its own start of a small Llama, its own order of the data and its own draws. Optuna's
median pruner gets the same sampler and as many trials, and five evaluations in each.
"""

import argparse
import contextlib
import io
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch
import transformers

import trl_lens
from benchmarks.diagnosis.workload import Workload
from trl_lens.tuning.space import grid_of, space_of, values_of

SPACE: dict[str, list[Any]] = {
    "learning_rate": [1e-4, 1e-1],
    "batch_size": [2, 4, 8],
    "optimizer": ["adam", "adamw"],
}
STEPS, GRID_TRIALS, TRIALS, EVALUATIONS = 100, 42, 16, 5


class Task:
    """Builds trainers, and counts the steps that they take."""

    def __init__(self, folder: Path, data: Path, seed: int) -> None:
        self.steps = 0
        self._workload = partial(Workload, folder, seed=seed, steps=STEPS, data=data)

    def trainer(self, params: dict[str, Any], *, lens: bool = False, **arguments: Any) -> Any:
        arguments["per_device_train_batch_size"] = params["batch_size"]
        arguments["weight_decay"] = 0.1 if params["optimizer"] == "adamw" else 0.0
        return self._workload(
            rate=params["learning_rate"],
            arguments=arguments,
            lens={} if lens else None,
            each_step=[self._count],
        ).trainer()

    def _count(self) -> None:
        self.steps += 1


def full_grid(task: Task, folder: Path, seed: int) -> float:
    space, losses = space_of(SPACE), []
    for point in grid_of(space, GRID_TRIALS):
        (trainer := task.trainer(values_of(space, point))).train()
        losses.append(float(trainer.evaluate()["eval_loss"]))
    return min(filter(math.isfinite, losses))


def sweep(task: Task, folder: Path, seed: int) -> float:
    build = partial(task.trainer, lens=True)
    with contextlib.redirect_stdout(io.StringIO()):
        return trl_lens.sweep(build, SPACE, trials=TRIALS, logdir=folder, seed=seed).best_value


class _Pruning(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trial: optuna.Trial) -> None:
        self._trial = trial

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self._trial.report(metrics["eval_loss"], state.global_step)
        if state.global_step < STEPS and self._trial.should_prune():
            raise optuna.TrialPruned


def median_pruner(task: Task, folder: Path, seed: int) -> float:
    def objective(trial: optuna.Trial) -> float:
        params = {
            "learning_rate": trial.suggest_float(
                "learning_rate", *SPACE["learning_rate"], log=True
            ),
            **{n: trial.suggest_categorical(n, SPACE[n]) for n in ("batch_size", "optimizer")},
        }
        trainer = task.trainer(params, eval_strategy="steps", eval_steps=STEPS // EVALUATIONS)
        trainer.add_callback(_Pruning(trial))
        trainer.train()
        return float(
            next(r for r in trainer.state.log_history[::-1] if "eval_loss" in r)["eval_loss"]
        )

    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=TRIALS // 3)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner())
    study.optimize(objective, n_trials=TRIALS)
    return study.best_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with prompt, chosen and rejected")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print("| Seed | The grid's best | sweep | Its steps | Median pruner | Its steps |")
    print("|---" * 6 + "|")
    for seed in arguments.seeds:
        results = []
        for search in (full_grid, sweep, median_pruner):
            with tempfile.TemporaryDirectory() as scratch:
                task = Task(Path(scratch), arguments.data, seed)
                results.append((search(task, Path(scratch, "search"), seed), task.steps))
        (best, all_steps), *others = results
        cells = (f"{loss / best - 1:+.1%} | {steps / all_steps:.0%}" for loss, steps in others)
        print(f"| {seed} | {best:.3f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
