"""What a training loop tells the recorder before its first step."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from trl_lens.ranks.shards import Storage
from trl_lens.runs.codec import Start
from trl_lens.settings import Settings


def default_folder() -> Path:
    """As TensorBoard's writers name a run."""
    return Path("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}")


@dataclass(frozen=True)
class Setup:
    model: nn.Module
    optimizer: Optimizer
    settings: Settings
    folder: Path
    start: Start
    description: Mapping[str, object] = field(default_factory=dict)
    """The run's own settings, for the `settings` table."""
    warmup_steps: int = 0
    mirror_metrics: bool = False
    """Whether nobody else writes the trainer's metrics to this folder as scalars."""
    can_stop: bool = False
    """Whether the loop can be told to save and stop."""
    unreadable_weights: str | None = None
    """Why weights and gradients cannot be read, if they cannot."""
    untraceable: str | None = None
    """Why the model's passes cannot be watched, if they cannot."""
    storage: Storage = field(default_factory=Storage)
    compiled: bool = False
    checkpoint: Path | None = None
    """The folder that a resumed run goes on from."""
    earlier_norms: Sequence[float] = ()
    """The recorder fills these in, from the run's earlier starts."""
