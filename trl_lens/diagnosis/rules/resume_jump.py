"""A resumed run that did not get back all that its checkpoint had."""

import math

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.tables import RESUMES

# Saving fp32 weights in 16 bits moves their scale by less than this.
_SAME_SCALE = 2e-3
# Steps that fp16 skips are counted by neither the optimiser nor the scheduler.
_LEAST_SHARE_OF_STEPS = 0.25


def judge(history: History) -> Finding | None:
    frame = history.recent(RESUMES, 1)
    step = int(frame.steps[0])
    found = {column: float(frame.column(column)[0, 0]) for column in RESUMES.columns}
    before, now = found["weight_scale_before"], found["weight_scale"]
    if found["blank_adapter"] == 1 or abs(now - before) > _SAME_SCALE * before:
        return Finding(
            Severity.WARNING,
            step + 1,
            "The weights after the resume are not the ones that were saved.",
            f"Every lora_B is zero after {step} steps."
            if found["blank_adapter"] == 1
            else f"The trainable tensors' typical norm was {before:.4g} and is {now:.4g}.",
            "Build the model as in the first start, with the same adapter name and the same "
            "frozen layers, and do not pass peft_config with a model that has its adapter.",
        )
    lost = {
        part: found[column]
        for part, column in (("optimiser", "optimizer_step"), ("scheduler", "scheduler_step"))
        if found[column] < _LEAST_SHARE_OF_STEPS * step
    }
    if not lost:
        return None
    counts = " and ".join(f"the {part} is at step {count:.0f}" for part, count in lost.items())
    rates = f" The rate was last logged at {found['lr_before']:.3g} and is {found['lr']:.3g}."
    return Finding(
        Severity.WARNING,
        step + 1,
        f"The run resumed with a fresh {' and '.join(lost)}.",
        f"After {step} steps, {counts}." + rates * math.isfinite(found["lr_before"]),
        "Resume from a checkpoint that has both optimizer.pt and scheduler.pt. "
        "With save_only_model=True, neither is written."
        if "trainer" in history.settings
        else "Save optimizer.state_dict() with the weights, and call optimizer.load_state_dict "
        "before you make the Lens.",
    )
