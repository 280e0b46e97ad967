"""What a step's batch gave the model to learn from."""

from trl_lens.probes.probe import Probe, Step
from trl_lens.schema.tables import PREFERENCES, SUPERVISION


class Supervision(Probe):
    """The counts came to the host with the gradients' norms, so this waits for nothing."""

    name = SUPERVISION.name

    def after_backward(self, step: Step) -> None:
        if counts := {name: n for name, n in step.tokens.items() if name in SUPERVISION.columns}:
            step.emit(SUPERVISION.at(step.number, **counts))
        if step.backward.preferences:
            step.emit(PREFERENCES.at(step.number, **step.backward.preferences))
