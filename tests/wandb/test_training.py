"""Real training inside a real, offline W&B run."""

import pytest
import torch
import wandb

import trl_lens
from tests.support.models import regression_batch, residual_stack
from tests.support.recording import failures, fingerprint, only_run, train
from tests.support.trainers import tiny_trainer
from tests.support.wandb_log import read_wandb

TIMINGS = ("_", "train_runtime", "train_samples_per", "train_steps_per")


@pytest.fixture(autouse=True)
def _no_service_left():
    yield
    wandb.teardown()


def trainers_rows(log):
    rows = (row for row in log.rows if not any(key.startswith("lens/") for key in row))
    return [{k: v for k, v in row.items() if not k.startswith(TIMINGS)} for row in rows]


def test_panels_join_the_trainers_run_and_leave_its_rows_and_weights(tmp_path):
    logs, prints = {}, {}
    for name in ("off", "on"):
        folder = tmp_path / name
        folder.mkdir()
        settings = {"plot_frequency": 2, "sample_every": 2, "save_path": folder / "run"}
        callbacks = [trl_lens.TrainingMonitor(**settings)] * (name == "on")
        with wandb.init(dir=folder):
            trainer = tiny_trainer(
                "sft", folder, lora=True, callbacks=callbacks, report_to=["wandb"]
            )
            trainer.train()
            prints[name] = fingerprint(trainer.model, trainer.optimizer)
        wandb.teardown()  # An older client's service may still be writing.
        logs[name] = read_wandb(folder)

    run, log = only_run(tmp_path / "on" / "run"), logs["on"]
    assert failures(run) == {}
    assert prints["on"] == prints["off"]
    assert len(trainers_rows(log)) == 5
    assert trainers_rows(log) == trainers_rows(logs["off"])
    for key in ("lens/surface/3d", "lens/gradients/map", "lens/residuals/write_ratio"):
        assert [row["train/global_step"] for row in log.rows if key in row] == [2, 4]
    losses = run.table("steps").set_index("step")["loss"]
    scalars = {row["train/global_step"]: row["lens/loss"] for row in log.rows if "lens/loss" in row}
    assert scalars == pytest.approx(losses[[1, 2, 4]].to_dict())
    assert log.media("lens/progress/loss")["data"][0]["y"] == pytest.approx(list(losses), rel=1e-5)
    assert (tmp_path / "on" / "run" / "report.html").stat().st_size > 1_000_000


def test_a_loop_that_counts_wandbs_steps_itself_loses_no_row(tmp_path):
    model = residual_stack()

    def loss_of(batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    with wandb.init(dir=tmp_path) as guest:
        train(
            model,
            torch.optim.SGD(model.parameters(), lr=0.01),
            loss_of,
            [regression_batch(seed) for seed in range(6)],
            folder=tmp_path / "run",
            each_step=lambda step: guest.log({"mine": step}, step=step),
            sample_every=1,
            plot_frequency=3,
        )
    log = read_wandb(tmp_path)
    assert [row["mine"] for row in log.rows if "mine" in row] == [1, 2, 3, 4, 5, 6]
    assert "lens/gradients/map" in log.figures()
