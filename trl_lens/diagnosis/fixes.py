"""Sentences of a fix that belong only to some set-ups. Each is `""`, or ends in a space."""

from trl_lens.diagnosis import run_types
from trl_lens.diagnosis.history import History


def leave_fp16(history: History) -> str:
    if not history.settings:
        return "If the run uses fp16, try bf16. "
    if history.settings.get("fp16") == "True":
        return "Use bf16=True in place of fp16=True. "
    return "Load the model in bfloat16 in place of float16. " if run_types.is_fp16(history) else ""


def adapter_scale(history: History) -> str:
    alpha, rank = history.number("peft.lora_alpha"), history.number("peft.r")
    if not (alpha and rank):
        return ""
    return f"Check the adapter's scale too, which should be lora_alpha / r = {alpha / rank:.3g}. "


def reentrant_checkpointing(history: History) -> str:
    if history.settings.get("gradient_checkpointing") == "False":
        return ""
    return "With gradient checkpointing, set use_reentrant=False in its keyword arguments. "
