"""Why a training row may be worth reading."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from trl_lens.diagnosis.uses import Examples
from trl_lens.schema.frames import Floats

NOTABLE = 2.5
"""A reason is given from this many standard deviations."""
# The others count as this many, which sets their place among those.
_AT_SPIKES, _USELESS, _STUCK, _MINOR = 6.0, 4.0, 3.0, 2.6
# Never learnt: its loss keeps this share, where the usual row's falls to the second.
_KEPT, _USUALLY_KEPT = 0.9, 0.7
_FAR_LONGER, _FOLLOWS_LENGTH = 3, 0.5


class Reason(NamedTuple):
    weights: Floats
    """For each example."""
    sentence: Callable[[int], str]


def reasons_of(examples: Examples, spikes: Collection[int]) -> list[Reason]:
    groups = _deviations(examples), _of_any_row(examples, spikes), _of_pairs(examples)
    return [reason for group in (*groups, _of_prompts(examples)) for reason in group]


def _deviations(examples: Examples) -> Iterator[Reason]:
    uses = examples.uses
    (
        (loss, usual_loss, loss_off),
        (rarity, usual_rarity, rarer),
        (repeated, usual_repeated, more),
    ) = (
        [examples.mean(values) for values in (uses[name], uses.usual(name), uses.deviations(name))]
        for name in ("loss", "rarity", "repetition")
    )

    def of_loss(example: int) -> str:
        level = "high" if loss_off[example] > 0 else "low"
        usual = usual_loss[example]
        return f"Its loss is {level}: {loss[example]:.3g}, against {usual:.3g} for its neighbours."

    yield Reason(np.abs(loss_off), of_loss)
    yield Reason(
        rarer.clip(0),
        lambda e: (
            f"Its tokens are rare in this data: {np.exp(rarity[e] - usual_rarity[e]):,.1f} "
            "times rarer than the usual row's."
        ),
    )
    yield Reason(
        more.clip(0),
        lambda e: (
            f"It repeats itself: {repeated[e]:.0%} is repetition, against "
            f"{usual_repeated[e]:.0%} in the usual row."
        ),
    )


def _of_any_row(examples: Examples, spikes: Collection[int]) -> Iterator[Reason]:
    uses, counts = examples.uses, examples.counts
    present = examples.total(np.isin(uses.steps, list(spikes)).astype(float))
    yield Reason(
        _AT_SPIKES * ((present > 1) & (2 * present >= counts)),
        lambda e: f"It was present at {present[e]:.0f} spikes of the gradient.",
    )
    yield Reason(
        _USELESS * (examples.total(uses["tokens"]) == 0), lambda _: "Nothing in it is supervised."
    )
    first, last = uses["loss"][examples.first], uses["loss"][examples.last]
    with np.errstate(all="ignore"):
        kept = np.where(counts > 1, last / first, np.nan)
    if np.isfinite(kept).any() and np.nanmedian(kept) < _USUALLY_KEPT:
        yield Reason(
            _STUCK * ((kept > _KEPT) & (uses.deviations("loss")[examples.last] > 2)),
            lambda e: (
                f"It is never learnt: over {counts[e]} uses its loss went from "
                f"{first[e]:.3g} to {last[e]:.3g}."
            ),
        )
    _, lowest, each = np.unique(uses["fingerprint"][examples.first], True, True)
    twins = examples.first[lowest[each]]
    yield Reason(
        _MINOR * (twins != examples.first),
        lambda e: f"It is a duplicate of row {uses.name_of(twins[e])}.",
    )


def _of_pairs(examples: Examples) -> Iterator[Reason]:
    uses, margins = examples.uses, examples.uses["margin"]
    if not np.isfinite(margins).any():
        return
    last, is_first = margins[examples.last], np.isin(np.arange(len(uses)), examples.first)
    right_since = examples.total(((margins >= 0) & ~is_first).astype(float))
    # Unless most pairs are right by now, a wrong one says nothing.
    if (
        np.mean(last[examples.counts > 1] > 0) > _USUALLY_KEPT
        if examples.counts.max() > 1
        else False
    ):
        yield Reason(
            _USELESS * ((examples.counts > 1) & (right_since == 0)),
            lambda e: (
                f"It stays wrong: after {examples.counts[e]} uses its margin is {last[e]:.2g}."
            ),
        )
    chosen, rejected = (
        (uses[n] - uses["shared"])[examples.first] for n in ("length", "rejected_length")
    )
    shorter, longer = np.minimum(chosen, rejected), np.maximum(chosen, rejected)
    yield Reason(
        _AT_SPIKES * (longer == 0), lambda _: "Its two sides are identical as the model gets them."
    )
    with np.errstate(all="ignore"):
        follows = abs(np.corrcoef(last, chosen - rejected)[0, 1]) if len(last) > 2 else 0
    # A side that is the other's beginning still differs in its end token.
    is_by_length = (shorter <= 1) | (
        (longer >= _FAR_LONGER * shorter) & (follows > _FOLLOWS_LENGTH)
    )
    yield Reason(
        _MINOR * (is_by_length & (longer > shorter + 1)),
        lambda e: (
            f"Length alone tells its sides apart: past their common start, the chosen one has "
            f"{chosen[e]:.0f} tokens and the rejected one {rejected[e]:.0f}."
        ),
    )


def _of_prompts(examples: Examples) -> Iterator[Reason]:
    uses, rewards = examples.uses, examples.mean(examples.uses["reward"])
    if not np.isfinite(rewards).any():
        return
    is_tied = examples.total((uses["reward_std"] > 0).astype(float)) == 0
    lowest, highest = np.nanmin(uses["reward"]), np.nanmax(uses["reward"])
    never = is_tied & np.isclose(rewards, lowest) & (lowest < highest or lowest <= 0)
    always = is_tied & np.isclose(rewards, highest) & (lowest < highest)
    tokens = examples.total(uses["tokens"])

    def reason(what: str, chosen: np.typing.NDArray[np.bool_]) -> Reason:
        waste = tokens[chosen].sum() / tokens.sum()
        return Reason(
            chosen * (_STUCK + np.log2(examples.counts)),
            lambda e: (
                f"It is {what}: in {examples.counts[e]} of {examples.counts[e]} groups, every "
                f"completion got the same reward, {rewards[e]:.3g} on average. Such prompts waste "
                f"{waste:.0%} of the generated tokens."
            ),
        )

    yield reason("never solved", never)
    yield reason("always solved", always)
    yield reason("always tied", is_tied & ~never & ~always)
