"""Replays a bad step before the optimiser moves, and says what became of it."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.optim import Optimizer

from trl_lens.anatomy.hooks import Hooks
from trl_lens.diagnosis.spikes import PAST_STEPS, is_spike
from trl_lens.numerics.tensors import norms
from trl_lens.probes.activations import Activations
from trl_lens.probes.budgets import Job
from trl_lens.probes.incidents.identity import fingerprint, tensors_of, worst_rows
from trl_lens.probes.incidents.trail import Follower
from trl_lens.probes.isolation import RandomState
from trl_lens.probes.passes import as_trained
from trl_lens.probes.probe import MicroBatch, Probe, Step, Subject
from trl_lens.schema.frames import is_missing
from trl_lens.schema.tables import INCIDENTS

# A replay costs a few steps. The wait before the next one of a kind doubles, up to this.
_LONGEST_WAIT = 512
_MOST_CHARACTERS = 2000


@dataclass
class _Pace:
    next_step: int = 0
    wait: int = 4

    def allows(self, step: int) -> bool:
        if step < self.next_step:
            return False
        self.next_step, self.wait = step + self.wait, min(2 * self.wait, _LONGEST_WAIT)
        return True


class Incidents(Probe):
    """On a healthy step it only keeps the random state, and does not wait for the device."""

    name = INCIDENTS.name
    runs_before_update = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._devices = {parameter.device for parameter in self.weights.parameters}
        self._randomness = RandomState(self._devices)
        self._norms: deque[float] = deque(subject.earlier_norms, maxlen=PAST_STEPS)
        self._paces: dict[tuple[bool, bool], _Pace] = defaultdict(_Pace)
        self._row: dict[str, Any] = {}
        self._poisoned = self._has_stepped = False
        self._hooks = Hooks()

    def before_step(self, step: Step) -> None:
        self._randomness = RandomState(self._devices)

    def after_backward(self, step: Step) -> None:
        each = step.grad_norms[~is_missing(step.grad_norms)]
        norm = float(np.linalg.norm(each.astype(np.float64)))
        finite = math.isfinite(norm) and _is_sound(step.loss)
        spiked = is_spike(norm, list(self._norms))
        self._norms.append(norm)
        if not self._poisoned and (spiked or not finite):
            self._row = {"kind": "spike" if finite else "non-finite"}
            step.due.add(self.name)  # Every rank has the same figures, and so does the same.

    def run(self, step: Step) -> None:
        has_norm = math.isfinite(self._norms[-1])
        if self._row["kind"] == "non-finite" and (broken := self._first_broken()):
            self._row |= {"phase": "update", "module": broken.rpartition(".")[0]}
            return
        self._has_stepped = False
        self._hooks.before_update(self.subject.optimizer, self._note_step)
        can_withhold = not self.weights.census.storage.opaque
        if not has_norm and self.subject.settings.stop_on_critical and can_withhold:
            self._hooks.before_update(self.subject.optimizer, self._withhold)
        batches = step.backward.micro_batches
        if len(batches) == 1 and self.weights.census.batches == 1:
            self._row |= self._identity(batches, 0, [])
        # The steps that a loss scaler skips must not use up the replay of a bad loss.
        if self._paces[has_norm, _is_sound(step.loss)].allows(step.number):
            with self.subject.time.spending(Job.UNPACED):
                self._replay(step)

    def after_step(self, step: Step) -> None:
        self._hooks.remove()
        row, self._row = self._row, {}
        if row.get("kind") == "non-finite":
            with self.weights.ranks.together("an incident's outcome"):
                self._poisoned = bool(self._first_broken())
            # A fused optimiser is called even for a step that it is told to skip.
            may_skip = step.backward.loss_scale != 1 or not self._has_stepped
            unharmed = "skipped" if may_skip and not math.isfinite(self._norms[-1]) else "survived"
            row.setdefault("outcome", "poisoned" if self._poisoned else unharmed)
        if row:
            step.emit(INCIDENTS.at(step.number, **row))

    def unhook(self) -> None:
        self._hooks.remove()

    def _first_broken(self) -> str:
        weights = self.weights
        own = weights.rows[~norms(weights.values()).isfinite().cpu().numpy()].tolist()
        rows = [row for each in weights.ranks.gather(own[:1], "broken weights") for row in each]
        return weights.names[min(rows)] if rows else ""

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def _withhold(self, optimizer: Optimizer, *_: object) -> None:
        """The run is about to be stopped, so leave it the weights that were still good."""
        # A loss scaler tells a fused optimiser this way to skip the step.
        if getattr(optimizer, "found_inf", None) is None:
            optimizer.zero_grad(set_to_none=True)
            self._row["outcome"] = "withheld"

    def _replay(self, step: Step) -> None:
        weights = self.weights
        # A sampled step has had its heads measured already.
        unseen = weights.anatomy.blocks and not (step.sampled or self.subject.compiled)
        with (
            as_trained(step, weights, self._randomness) as losses,
            Activations(self.subject).watching(step) if unseen else nullcontext(),
        ):
            trails = [
                Follower(weights, rows=next(map(len, tensors_of(batch.contents)), 0)).follow(loss)
                for batch, loss in losses
            ]
        index = max(range(len(trails)), key=lambda i: trails[i].badness)
        worst = trails[index]
        row = self._identity(step.backward.micro_batches, index, worst_rows(worst.by_row))
        row |= {"phase": worst.phase, "module": worst.module}
        everyone = weights.ranks.gather((worst.badness, row), "the worst batch")
        rank = max(range(len(everyone)), key=lambda i: everyone[i][0])
        self._row |= everyone[rank][1] | {"rank": rank if len(everyone) > 1 else None}

    def _identity(
        self, batches: Sequence[MicroBatch], index: int, rows: list[int]
    ) -> dict[str, Any]:
        batch = batches[index]
        text = None
        if self.subject.settings.keep_text and batch.text_of:
            text = batch.text_of(rows)[:_MOST_CHARACTERS]
        return {
            "epoch": batch.epoch,
            "micro_batch": index,
            "fingerprint": fingerprint(batch.contents),
            "worst_rows": " ".join(map(str, rows)),
            "text": text,
        }


def _is_sound(loss: float) -> bool:
    return math.isfinite(loss) or bool(is_missing(loss))
