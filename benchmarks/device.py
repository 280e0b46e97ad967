"""The device that the tests and the benchmarks train on: `TEST_DEVICE=cuda` for a GPU."""

import os

import torch

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
ON_CPU = DEVICE.type == "cpu"
