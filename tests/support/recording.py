"""Short ways to record a run and read it back."""

import hashlib
import pickle
import random
from functools import partial

import numpy as np
import torch

import trl_lens
from benchmarks.device import DEVICE, ON_CPU


def only_run(folder):
    (run,) = trl_lens.read(folder).values()
    return run


def reasons(run):
    """Why things were not measured, joined by what they are."""
    return run.table("not_measured").groupby("what")["reason"].agg(" ".join).to_dict()


def failures(run):
    """The probes and sinks that raised. Containment would otherwise hide them from a test."""
    return {what: reason for what, reason in reasons(run).items() if "Stopped by" in reason}


def train(model, optimizer, loss_of, batches, *, folder, each_step=None, **settings):
    """The plain loop of the README. `each_step` is called while the gradients are there."""
    with trl_lens.Lens(model, optimizer, save_path=folder, **settings) as lens:
        for step, batch in enumerate(batches, start=1):
            loss = loss_of(batch)
            loss.backward()
            lens.after_backward(loss, replay=partial(loss_of, batch))
            if each_step:
                each_step(step)
            optimizer.step()
            optimizer.zero_grad()
            lens.after_step()
    run = only_run(folder)
    assert failures(run) == {}
    return run


def flat_weights(model):
    """On the host, in 64 bits."""
    trainable = [p.detach().cpu() for p in model.parameters() if p.requires_grad]
    return torch.cat([p.flatten().double() for p in trainable])


def set_weights(model, flat):
    trainable = [p for p in model.parameters() if p.requires_grad]
    for p, piece in zip(trainable, flat.split([p.numel() for p in trainable]), strict=True):
        p.data = piece.view_as(p).to(p).clone()


def fingerprint(model, optimizer):
    """Everything that later training could depend on, bit for bit."""

    def digest(tensor):
        return hashlib.sha1(tensor.detach().flatten().view(torch.uint8).cpu().numpy()).hexdigest()

    states = optimizer.state_dict()["state"]
    return {
        "weights": {name: digest(tensor) for name, tensor in model.state_dict().items()},
        "optimizer": {(i, k): digest(v) for i, state in states.items() for k, v in state.items()},
        "modes": [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ],
        "trainable": [parameter.requires_grad for parameter in model.parameters()],
        "torch": digest(torch.get_rng_state()),
        "device": digest((torch if ON_CPU else torch.get_device_module(DEVICE)).get_rng_state()),
        "numpy": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "python": random.getstate(),
    }
