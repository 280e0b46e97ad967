"""Which parameters are trainable, and which of them the optimiser holds."""

import re
from functools import partial
from typing import NamedTuple

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.anatomy.names import plain_parameters
from trl_lens.probes.probe import Probe, Step, Subject
from trl_lens.schema.tables import MEMBERSHIP

_TASKS_WITH_A_HEAD = re.compile(r"For(\w*Classification|QuestionAnswering|MultipleChoice)$")


class _Row(NamedTuple):
    dtype: str
    trainable: bool
    in_optimizer: bool
    new_head: bool


class Membership(Probe):
    """Looks on the first step that it sees and on sampled ones, and writes when it has changed."""

    name = MEMBERSHIP.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._parameters = plain_parameters(self.weights.anatomy.model)
        self._seen: list[tuple[bool, bool]] | None = None
        self._rows: dict[str, _Row] = {}

    def measure(self, step: Step) -> None:
        if self._seen is not None and not step.sampled:
            return
        held = {p for group in self.subject.optimizer.param_groups for p in group["params"]}
        seen = [(p.requires_grad, p in held) for p in self._parameters.values()]
        rows = {}
        if seen != self._seen:
            self._seen, new_heads = seen, _new_heads(self.weights.anatomy)
            rows = {
                name: _Row(str(p.dtype).removeprefix("torch."), *flags, name.startswith(new_heads))
                for (name, p), flags in zip(self._parameters.items(), seen, strict=True)
            }
        self.pool(rows, partial(self._combine, step))

    def _combine(self, step: Step, shares: list[dict[str, _Row]]) -> None:
        for rows in shares:
            self._rows |= rows
        if any(shares):
            columns = dict(zip(_Row._fields, zip(*self._rows.values(), strict=True), strict=True))
            step.emit(MEMBERSHIP.at(step.number, parameter=tuple(self._rows), **columns))


def _new_heads(anatomy: Anatomy) -> tuple[str, ...]:
    """The prefixes of the task heads that the model's checkpoint did not have."""
    model = anatomy.modules[""]
    task = type(model).__name__
    known = getattr(getattr(model, "config", None), "architectures", None)
    if not _TASKS_WITH_A_HEAD.search(task) or task in (known or ()):
        return ()
    body = getattr(model, "base_model", model)
    return tuple(f"{name}." for name, child in model.named_children() if child is not body)
