"""Rollouts that give a policy nothing to learn from."""

import numpy as np
from numpy.typing import NDArray

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import MACHINE, POLICY

# With few prompts a step and a sparse reward, a few steps tie by chance. A run that has had a
# signal gets longer, and longer still the more often it has tied before.
_STEPS_FROM_THE_START = 5
_STEPS_LATER = 9
_CHANCE = 1e-4
_ALL = 0.99
# Where completions are masked for their length, the odd one still ends in time.
_MOSTLY, _RECENT_STEPS = 8, 10


def judge(history: History) -> Finding | None:
    ties = history.series(POLICY, "tied_share")
    if since := _lasting(history, ties.steps, ties.values >= _ALL):
        _, rewards = history.series(POLICY, "reward")
        return Finding(
            Severity.WARNING,
            since,
            "Each prompt's completions all get the same reward, so every advantage is 0.",
            f"frac_reward_zero_std has been 1 for {history.step - since + 1} steps, at a mean "
            f"reward of {rewards[-1]:.3g}.",
            "Check that the reward depends on the completion. Then raise num_generations or "
            "temperature, give partial credit, or use prompts that the model sometimes solves.",
        )
    if not history.has(MACHINE):
        return None
    steps, tokens = history.series(MACHINE, "supervised_tokens")
    blank = tokens[-_RECENT_STEPS:] == 0
    mostly = int(steps[-len(blank) + blank.argmax()]) if blank.sum() >= _MOSTLY else None
    if since := _lasting(history, steps, tokens == 0) or mostly:
        return Finding(
            Severity.WARNING,
            since,
            "Nearly every completion is masked, so no token enters the loss.",
            f"{blank.sum()} of the last {len(blank)} steps had no completion token in the loss.",
            "Raise max_completion_length, or set mask_truncated_completions=False.",
        )
    return None


def _lasting(history: History, steps: NDArray[np.int64], blank: NDArray[np.bool_]) -> int | None:
    """The step since which there has been no signal, if that is too long for chance."""
    if not blank[-1]:
        return None
    since = onset(steps, blank)
    length, earlier = history.step - since + 1, steps < since
    if not earlier.any():
        return since if length >= _STEPS_FROM_THE_START else None
    by_chance = blank[earlier].mean() ** (~earlier).sum()
    return since if length >= _STEPS_LATER and by_chance < _CHANCE else None
