"""A policy's own figures beside the size of the update that they caused."""

from trl_lens.probes.probe import Probe, Step
from trl_lens.schema.tables import POLICY


class Policy(Probe):
    name = POLICY.name

    def after_step(self, step: Step) -> None:
        if figures := step.backward.policy:
            columns = dict.fromkeys(POLICY.columns) | {**figures, "update_ratio": step.update_ratio}
            step.emit(POLICY.at(step.number, **columns))
            if "kl" not in figures:
                step.gap("policy.kl", "With beta=0 the trainer keeps no reference model.")
