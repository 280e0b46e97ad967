"""Runs that only TensorBoard's own writer has recorded."""

import math

from torch.utils.tensorboard import SummaryWriter


def write_plain(folder, steps=range(1, 61), *, nan_from=math.inf, tag="train/loss"):
    with SummaryWriter(folder) as writer:
        for step in steps:
            writer.add_scalar(tag, math.nan if step >= nan_from else 1 + 3 / step**0.5, step)
            writer.add_scalar("mine/accuracy", step / 100, step)
