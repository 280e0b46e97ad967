"""A policy's own figures beside the size of the update that they caused."""

from trl_lens.probes.probe import Probe, Step
from trl_lens.schema.tables import POLICY


class Policy(Probe):
    name = POLICY.name

    def after_step(self, step: Step) -> None:
        if step.backward.policy:
            # The trainer has averaged its figures already. This waits for the update's size.
            self.pool(None, lambda _: self._emit(step))

    def _emit(self, step: Step) -> None:
        figures = {**step.backward.policy, "update_ratio": step.update_ratio}
        step.emit(POLICY.at(step.number, **dict.fromkeys(POLICY.columns) | figures))
        if "kl" not in figures:
            step.gap("policy.kl", "With beta=0 the trainer keeps no reference model.")
