"""One small job, with its model and data divided in several ways."""

from contextlib import nullcontext
from functools import partial

import pandas as pd
import torch
import transformers as tf
from torch.nn.parallel import DistributedDataParallel

import trl_lens
from benchmarks.device import DEVICE
from tests.support.models import tiny_batch, tiny_model

STEPS = 4
SETTINGS = {"sample_every": 2, "time_budget": 0, "plot_frequency": 3}


def saved_model(folder, family="llama"):
    if not (folder / family).exists():
        tiny_model(family, attention_dropout=0.0).save_pretrained(folder / family)
    return folder / family


def model_of(saved, ddp=False, **sizes):
    config = {"distributed_config": tf.distributed.DistributedConfig(**sizes)} if sizes else {}
    model = tf.AutoModelForCausalLM.from_pretrained(saved, use_cache=False, **config)
    model.to(DEVICE).train()
    return DistributedDataParallel(model) if ddp else model


def batch_of(step, halves=(0, 1)):
    """The step's batch, or half of it. The halves have equally many tokens."""
    parts = [tiny_batch("llama", seed=2 * step + half, rows=2) for half in halves]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def run_loop(model, optimizer, loss_of, batches, folder, each_step=None, **settings):
    """A plain loop under the lens, or without it if there is no `folder`."""
    settings = {"save_path": folder} | settings
    with trl_lens.Lens(model, optimizer, **settings) if folder else nullcontext() as lens:
        for step, batch in enumerate(batches, start=1):
            (loss := loss_of(batch)).backward()
            if lens:
                lens.after_backward(loss, replay=partial(loss_of, batch))
            optimizer.step()
            optimizer.zero_grad()
            if lens:
                lens.after_step()
            if each_step:
                each_step(step)


def run_job(model, folder, halves=(0, 1), *, steps=STEPS, loss_of=None, each_step=None, **settings):
    """Train under the lens, or without it if there is no `folder`. Returns the local weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)
    loss_of = loss_of or (lambda batch: model(**batch).loss)
    batches = (batch_of(step, halves) for step in range(1, steps + 1))
    run_loop(model, optimizer, loss_of, batches, folder, each_step, **SETTINGS | settings)
    return [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]


def assert_tables_agree(run, reference, name, columns=None, rtol=2e-3, atol=2e-5, where=None):
    found, expected = (r.table(name) for r in (run, reference))
    if where:
        found, expected = (table.query(where).reset_index(drop=True) for table in (found, expected))
    assert len(expected)
    kept = columns or expected.columns
    pd.testing.assert_frame_equal(found[kept], expected[kept], rtol=rtol, atol=atol, obj=name)


def are_identical(weights, others):
    return all(torch.equal(a, b) for a, b in zip(weights, others, strict=True))
