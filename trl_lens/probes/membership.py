"""Which parameters are trainable, and which of them the optimiser holds."""

import re

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.anatomy.names import plain_parameters
from trl_lens.probes.probe import NotMeasuredError, Probe, Step, Subject
from trl_lens.schema.tables import MEMBERSHIP

_TASKS_WITH_A_HEAD = re.compile(r"For(\w*Classification|QuestionAnswering|MultipleChoice)$")


class Membership(Probe):
    """Looks on the first step that it sees and on sampled ones, and writes when it has changed."""

    name = MEMBERSHIP.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._parameters = plain_parameters(self.weights.anatomy.model)
        self._written: tuple[list[bool], list[bool]] | None = None

    def after_backward(self, step: Step) -> None:
        if self._written and not step.sampled:
            return
        parameters = self._parameters.values()
        held = {p for group in self.subject.optimizer.param_groups for p in group["params"]}
        trainable, in_optimizer = (
            [p.requires_grad for p in parameters],
            [p in held for p in parameters],
        )
        if self._written == (trainable, in_optimizer):
            return
        self._written = trainable, in_optimizer
        if any(trainable) and not self.weights.size:
            raise NotMeasuredError("The optimiser holds shards, not the model's own parameters.")
        new_heads = _new_heads(self.weights.anatomy)
        step.emit(
            MEMBERSHIP.at(
                step.number,
                parameter=tuple(self._parameters),
                dtype=[str(p.dtype).removeprefix("torch.") for p in parameters],
                trainable=trainable,
                in_optimizer=in_optimizer,
                new_head=[name.startswith(new_heads) for name in self._parameters],
            )
        )


def _new_heads(anatomy: Anatomy) -> tuple[str, ...]:
    """The prefixes of the task heads that the model's checkpoint did not have."""
    model = anatomy.modules[""]
    task = type(model).__name__
    known = getattr(getattr(model, "config", None), "architectures", None)
    if not _TASKS_WITH_A_HEAD.search(task) or task in (known or ()):
        return ()
    body = getattr(model, "base_model", model)
    return tuple(f"{name}." for name, child in model.named_children() if child is not body)
