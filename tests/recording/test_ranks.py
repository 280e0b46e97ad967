"""Two real processes over gloo. This file is also the script that each of them runs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import trl_lens
from tests.support.models import regression_batch, residual_stack, tiny_model
from tests.support.orders import OrdersAt
from tests.support.recording import failures, flat_weights, only_run, reasons
from tests.support.trainers import tiny_trainer
from trl_lens.recorder import steering


def train_with_trainer(folder, scratch, rows):
    monitor = trl_lens.TrainingMonitor(save_path=folder, plot_frequency=2, sample_every=1)
    model = tiny_model("llama", attention_dropout=0.0)
    arguments = {"model": model, "per_device_train_batch_size": rows, "optim": "sgd"}
    tiny_trainer("sft", scratch, callbacks=[monitor], **arguments).train()


def train_steered(folder, scratch):
    steering._SECONDS_BETWEEN_LOOKS = 0
    monitor = trl_lens.TrainingMonitor(save_path=folder, allow_control=True, enable_3d=False)
    orders = OrdersAt(folder, {1: "scale-lr 0.1", 3: "stop"})
    trainer = tiny_trainer("sft", scratch, callbacks=[monitor, orders], max_steps=6)
    trainer.train()
    torch.save((trainer.state.global_step, flat_weights(trainer.model)), scratch / "steered.pt")


def train_sharded(folder):
    model, (inputs, targets) = residual_stack(), regression_batch()
    for module in (*model[1:-1], model):
        fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trl_lens.Lens(model, optimizer, save_path=folder) as lens:
        for _ in range(2):
            (loss := (model(inputs) - targets).square().mean()).backward()
            lens.after_backward(loss, replay=lambda: model(inputs).sum())
            optimizer.step()
            optimizer.zero_grad()
            lens.after_step()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "LOCAL_WORLD_SIZE": "2",
    }
    # Left to itself, the first rank would serve the rendezvous on every interface.
    with socket.create_server(("127.0.0.1", port)) as listener:
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.recording.test_ranks", folder],
            cwd=Path(__file__).parents[2],
            env=shared | {"RANK": rank, "LOCAL_RANK": rank, "TORCHELASTIC_USE_AGENT_STORE": "True"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
        del store
    return folder


def test_ddp_writes_one_run_that_agrees_with_one_process(folder, tmp_path):
    train_with_trainer(tmp_path / "run", tmp_path, rows=4)
    alone, together = only_run(tmp_path / "run"), only_run(folder / "ddp")
    assert failures(together) == {}
    for table, column in (
        ("steps", "loss"),
        ("gradients", "grad_norm"),
        ("optimizer", "update_norm"),
    ):
        expected = alone.table(table)[column].tolist()
        assert together.table(table)[column].tolist() == pytest.approx(expected, rel=1e-3)
    assert together.table("noise")["batches"].tolist() == [2] * 4
    assert "several processes" in reasons(together)["surface"]


def test_every_rank_follows_an_order(folder):
    (step, weights), (other_step, others) = (torch.load(folder / r / "steered.pt") for r in "01")
    assert step == other_step == 3
    assert torch.equal(weights, others)
    assert only_run(folder / "steered").table("steps")["lr"][1] < 1e-4


def test_sharded_weights_are_not_measured_and_the_rest_is(folder):
    run = only_run(folder / "fsdp")
    assert failures(run) == {}
    assert run.table("gradients").empty
    assert "sharded" in reasons(run)["gradients"]
    assert run.table("steps")["loss"].notna().tolist() == [True, True]
    assert run.table("steps")["grad_norm"].isna().all()
    assert run.table("residuals")["write_ratio"].notna().sum() == 6


if __name__ == "__main__":
    output = Path(sys.argv[1])
    train_with_trainer(output / "ddp", output / os.environ["RANK"], rows=2)
    train_steered(output / "steered", output / os.environ["RANK"])
    train_sharded(output / "fsdp")
