import os
from unittest import mock

import hypothesis
import pytest

from tests.support.oldest import reason_to_skip

# Set before any host is imported. Nothing that a test does may leave this machine.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
    TRL_EXPERIMENTAL_SILENCE="1",
    # The models are tiny, so threads only get in each other's way.
    OMP_NUM_THREADS="1",
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment():
    """Trainers pass their settings to Accelerate in variables, which would reach the next test."""
    with mock.patch.dict(os.environ):
        yield


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_skip(item.nodeid):
            item.add_marker(pytest.mark.skip(reason))
