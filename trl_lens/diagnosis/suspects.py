"""Ranks the training rows that are worth reading."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trl_lens.diagnosis.uses import Uses
from trl_lens.numerics.fingerprints import Integers
from trl_lens.runs.recording import Recording
from trl_lens.schema.frames import Floats
from trl_lens.schema.tables import INCIDENTS

# A reason is given from this many standard deviations.
_NOTABLE = 2.5
# The others count as this many, which sets their place among those.
_AT_SPIKES, _UNSUPERVISED, _NEVER_LEARNT, _DUPLICATE = 6.0, 4.0, 3.0, 2.6
# Never learnt: its loss keeps this share, where the usual row's falls to the second.
_KEPT, _USUALLY_KEPT = 0.9, 0.7


@dataclass(frozen=True)
class Suspect:
    row: int | None
    reason: str
    document: int | None
    fingerprint: str
    score: float
    loss: float | None
    tokens: int
    steps: list[int]
    use: int
    """The index of its first use."""


class Examples:
    """Each example's figures, over its uses."""

    def __init__(self, uses: Uses) -> None:
        self.uses = uses
        _, self.first, self._of_use, self.counts = np.unique(
            uses.identities, return_index=True, return_inverse=True, return_counts=True
        )

    def total(self, values: Floats) -> Floats:
        return np.bincount(self._of_use, values, len(self.first)).astype(np.float64)

    def mean(self, values: Floats) -> Floats:
        known = np.isfinite(values)
        with np.errstate(invalid="ignore"):
            return self.total(np.where(known, values, 0)) / self.total(known.astype(float))

    def uses_of(self, example: int) -> Integers:
        return self._in_order[self._ends[example] - self.counts[example] : self._ends[example]]

    @property
    def last(self) -> Integers:
        return self._in_order[self._ends - 1]

    @cached_property
    def _in_order(self) -> Integers:
        return np.argsort(self._of_use, kind="stable")

    @cached_property
    def _ends(self) -> Integers:
        return np.cumsum(self.counts)


def spikes_in(recording: Recording) -> list[int]:
    """The steps at which the gradient spiked."""
    frames = (f for f in recording.frames(INCIDENTS) if f.labels["kind"] == ("spike",))
    return [step for frame in frames for step in frame.steps.tolist()]


def suspects_among(uses: Uses, spikes: Collection[int], most: int) -> list[Suspect]:
    """The worst first. `spikes` are steps."""
    if not len(uses):
        return []
    examples = Examples(uses)
    reasons = _Reasons(examples, spikes)
    weights = np.array(list(reasons.weights.values()))
    scores = np.where(weights.max(axis=0) >= _NOTABLE, np.linalg.norm(weights, axis=0), 0)
    found = []
    for example in np.argsort(-scores, kind="stable")[: min(most, np.count_nonzero(scores))]:
        use, loss = int(examples.first[example]), reasons.means["loss"][example]
        row, document = (uses[name][use] for name in ("row", "document"))
        found.append(
            Suspect(
                row=None if np.isnan(row) else int(row),
                reason=" ".join(reasons.of(example)),
                document=None if np.isnan(document) else int(document),
                fingerprint=f"{int(uses['fingerprint'][use]):012x}",
                score=round(float(scores[example]), 1),
                loss=None if np.isnan(loss) else float(f"{loss:.5g}"),
                tokens=int(uses["tokens"][use]),
                steps=uses.steps[examples.uses_of(example)].tolist(),
                use=use,
            )
        )
    return found


class _Reasons:
    def __init__(self, examples: Examples, spikes: Collection[int]) -> None:
        uses, names = examples.uses, ("loss", "rarity", "repetition")
        self._examples = examples
        self.means = {name: examples.mean(uses[name]) for name in names}
        self._usual = {name: examples.mean(uses.usual(name)) for name in names}
        deviations = {name: uses.deviations(name) for name in names}
        loss, rarity, repetition = (examples.mean(deviations[name]) for name in names)
        self._spikes = examples.total(np.isin(uses.steps, list(spikes)).astype(float))
        self._twins = _twins(uses, examples.first)
        is_at_spikes = (self._spikes > 1) & (2 * self._spikes >= examples.counts)
        is_stuck = _never_learnt(examples) & (deviations["loss"][examples.last] > 2)
        self.weights = {
            "high": loss.clip(0),
            "low": (-loss).clip(0),
            "rare": rarity.clip(0),
            "repeats": repetition.clip(0),
            "spikes": _AT_SPIKES * is_at_spikes,
            "unsupervised": _UNSUPERVISED * (examples.total(uses["tokens"]) == 0),
            "stuck": _NEVER_LEARNT * is_stuck,
            "duplicate": _DUPLICATE * (self._twins != examples.first),
        }

    def of(self, example: int) -> Iterator[str]:
        examples, uses = self._examples, self._examples.uses
        loss, rarity, repetition = (mean[example] for mean in self.means.values())
        usual_loss, usual_rarity, usual_repetition = (u[example] for u in self._usual.values())
        first, last = uses["loss"][examples.uses_of(example)[[0, -1]]]
        sentences = {
            "high": f"Its loss is high: {loss:.3g}, against {usual_loss:.3g} for its neighbours.",
            "low": f"Its loss is low: {loss:.3g}, against {usual_loss:.3g} for its neighbours.",
            "rare": f"Its tokens are rare in this data: {np.exp(rarity - usual_rarity):.2g} times "
            "rarer than the usual row's.",
            "repeats": f"It repeats itself: {repetition:.0%} is repetition, against "
            f"{usual_repetition:.0%} in the usual row.",
            "spikes": f"It was present at {self._spikes[example]:.0f} spikes of the gradient.",
            "unsupervised": "Nothing in it is supervised.",
            "stuck": f"It is never learnt: over {examples.counts[example]} uses its loss went from "
            f"{first:.3g} to {last:.3g}.",
            "duplicate": f"It is a duplicate of row {uses.name_of(self._twins[example])}.",
        }
        for name in sorted(self.weights, key=lambda name: -self.weights[name][example]):
            if self.weights[name][example] >= _NOTABLE:
                yield sentences[name]


def _twins(uses: Uses, firsts: Integers) -> Integers:
    """For each example, the first use of the first example with its fingerprint."""
    _, lowest, each = np.unique(uses["fingerprint"][firsts], True, True)
    return firsts[lowest[each]]


def _never_learnt(examples: Examples) -> np.typing.NDArray[np.bool_]:
    losses, is_repeated = examples.uses["loss"], examples.counts > 1
    with np.errstate(all="ignore"):
        kept = losses[examples.last] / losses[examples.first]
    known = kept[is_repeated & np.isfinite(kept)]
    others_are_learnt = bool(known.size) and np.median(known) < _USUALLY_KEPT
    return np.asarray(is_repeated & (kept > _KEPT) & others_are_learnt)
