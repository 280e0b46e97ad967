"""The gradient of each term of the loss, and how the terms agree."""

from itertools import combinations

import numpy as np

from trl_lens.numerics.sketches import fold_each
from trl_lens.numerics.tensors import joined, norms, to_host
from trl_lens.probes.bench import Bench, bench_for
from trl_lens.probes.budgets import Job
from trl_lens.probes.probe import Loss, Probe, Step, Subject
from trl_lens.schema.frames import MISSING, Floats
from trl_lens.schema.tables import OBJECTIVE_COSINES, OBJECTIVES, WHOLE_MODEL


class Objectives(Probe):
    """Replays the step's batch once for each term. Norms are exact, and cosines come from folds."""

    name = OBJECTIVES.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._has_terms = True
        self._measured_at = 0
        self._blocks = [WHOLE_MODEL, *dict.fromkeys(self.weights.blocks)]
        self._members = np.array(self._blocks)[:, None] == np.array(self.weights.blocks)
        self._members[0] = True

    def is_due(self, step: Step) -> bool:
        asked = self.subject.settings.plots_at(step.number)
        paced = step.sampled and self.subject.time.allows(Job.OBJECTIVES)
        return self._has_terms and (asked or paced)

    def finish(self, step: Step) -> None:
        if self._has_terms and self._measured_at != step.number:
            self.run(step)

    def run(self, step: Step) -> None:
        self._measured_at = step.number
        with (
            self.subject.time.spending(Job.OBJECTIVES),
            bench_for(self.weights, step.backward.replay, "terms of the loss") as bench,
        ):
            terms = bench.objective.terms()
            self._has_terms = len(terms) > 1
            if not self._has_terms:
                return
            found = {name: _norms_and_folds(bench, loss) for name, loss in terms.items()}
        blocks = self._blocks
        step.emit(
            OBJECTIVES.at(
                step.number,
                term=[name for name in found for _ in blocks],
                block=blocks * len(found),
                grad_norm=np.concatenate(
                    [np.sqrt(self._by_block(np.square(each))) for each, _ in found.values()]
                ),
            )
        )
        pairs = list(combinations(found, 2))
        step.emit(
            OBJECTIVE_COSINES.at(
                step.number,
                term=[name for name, _ in pairs for _ in blocks],
                other=[name for _, name in pairs for _ in blocks],
                block=blocks * len(pairs),
                cosine=np.concatenate([self._cosines(found[a][1], found[b][1]) for a, b in pairs]),
            )
        )

    def _by_block(self, each: Floats) -> Floats:
        own = np.where(self._members & self.weights.counted, each, 0).sum(axis=1)
        return self.weights.ranks.total(own, "sums by block")

    def _cosines(self, a: Floats, b: Floats) -> Floats:
        ab, aa, bb = (self._by_block((u * v).sum(axis=1)) for u, v in ((a, b), (a, a), (b, b)))
        return np.where(aa * bb == 0, MISSING, ab / np.sqrt(aa * bb))


def _norms_and_folds(bench: Bench, loss: Loss) -> tuple[Floats, Floats]:
    _, gradients = bench.gradient(of=loss)
    each, folds = to_host(norms(gradients), joined(fold_each(gradients)))
    return each.astype(np.float64), folds.reshape(len(gradients), -1).astype(np.float64)
