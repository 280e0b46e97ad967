"""What a trainer plans at its start, and what it got back from a checkpoint."""

from collections.abc import Iterator

import numpy as np
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerState

from trl_lens.numerics.tensors import norms
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import RESUMES, SCHEDULE
from trl_lens.trainers import scale_out

_STATE_KEY = "trl_lens_weights"
_SCHEDULE_POINTS = 101


def start_frames(trainer: Trainer) -> Iterator[Frame]:
    state = trainer.state
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if isinstance(scheduler, LambdaLR):
        steps = np.unique(np.linspace(1, state.max_steps, _SCHEDULE_POINTS).astype(int)).tolist()
        rates = [float(scheduler.base_lrs[0] * scheduler.lr_lambdas[0](step - 1)) for step in steps]
        yield SCHEDULE.at(state.global_step, planned_step=steps, lr=rates)
    if not state.global_step:
        return
    optimizer = scale_out.bare(trainer.optimizer)
    saved = state.stateful_callbacks.get(_STATE_KEY, {})
    logged = [entry["learning_rate"] for entry in state.log_history if "learning_rate" in entry]
    readable = scale_out.holds_whole_weights(trainer.model_wrapped)
    yield RESUMES.at(
        state.global_step,
        optimizer_step=_steps_taken(trainer) if readable else None,
        scheduler_step=scheduler.last_epoch if isinstance(scheduler, LambdaLR) else None,
        lr_before=logged[-1] if logged else None,
        lr=float(optimizer.param_groups[0]["lr"]),
        weight_scale_before=saved["scale"] if saved.get("step") == state.global_step else None,
        weight_scale=_weight_scale(trainer.model) if readable else None,
        blank_adapter=_has_blank_adapter(trainer.model) if readable else None,
    )


def note_weights(state: TrainerState, model: nn.Module) -> None:
    """Leave a figure in the checkpoint by which a later start knows the weights again."""
    if scale_out.holds_whole_weights(model):
        state.stateful_callbacks[_STATE_KEY] = {
            "step": state.global_step,
            "scale": _weight_scale(model),
        }


def _weight_scale(model: nn.Module) -> float:
    """The geometric mean of the trainable tensors' norms, in which a small tensor counts too."""
    each = norms([p.detach() for p in model.parameters() if p.requires_grad])
    return float(each.cpu().double().clamp(min=1e-12).log().mean().exp())


def _steps_taken(trainer: Trainer) -> int | None:
    """By the optimiser's own count, if it keeps one."""
    optimizer = scale_out.bare(trainer.optimizer)
    if not optimizer.state:
        has_moments = "betas" in optimizer.defaults or optimizer.defaults.get("momentum")
        return 0 if has_moments else None
    return max((int(s["step"]) for s in optimizer.state.values() if "step" in s), default=None)


def _has_blank_adapter(model: nn.Module) -> bool:
    second_halves = [p for n, p in model.named_parameters() if "lora_B" in n and p.requires_grad]
    return bool(second_halves) and not norms([p.detach() for p in second_halves]).any()
