"""Each micro-batch's own loss, to hold the accumulated loss against."""

from trl_lens.probes.bench import bench_for
from trl_lens.probes.budgets import Job
from trl_lens.probes.probe import NotMeasuredError, Probe, Step, Subject
from trl_lens.schema.tables import ACCUMULATION

# Each costs a forward pass, and a wrong scale is a factor of 2 or more, so a few are enough.
_MOST_REPLAYED = 4


class Accumulation(Probe):
    """Runs once, on the first step that has several micro-batches."""

    name = ACCUMULATION.name
    runs_before_update = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._done = False

    def is_due(self, step: Step) -> bool:
        return not self._done and len(step.backward.micro_batches) > 1

    def run(self, step: Step) -> None:
        batches, self._done = step.backward.micro_batches, True
        if step.backward.policy:
            raise NotMeasuredError("A policy's loss is about 0, whatever it is scaled by.")
        losses = []
        with self.subject.time.spending(Job.UNPACED):
            for batch in batches[:_MOST_REPLAYED]:
                with bench_for(self.weights, batch.alone, "accumulation") as bench:
                    losses.append(bench.loss())
        step.emit(
            ACCUMULATION.at(
                step.number, micro_batch=range(len(losses)), batches=len(batches), own_loss=losses
            )
        )
