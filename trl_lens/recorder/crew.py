"""The probes of one run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.anatomy.names import plain_parameters
from trl_lens.numerics.tensors import device_of
from trl_lens.probes.activations import Activations
from trl_lens.probes.budgets import CopyBudget, TimeBudget
from trl_lens.probes.catalogue import PROBES
from trl_lens.probes.probe import NotMeasuredError, Probe, Step, Subject
from trl_lens.probes.weights import Weights
from trl_lens.ranks.census import Census
from trl_lens.ranks.group import RankError
from trl_lens.ranks.pool import Pool
from trl_lens.recorder.obstacles import NOTHING_TRAINABLE, obstacles
from trl_lens.recorder.outlet import Outlet, reason_for
from trl_lens.recorder.setup import Setup
from trl_lens.schema.frames import Frame

_RANKS = "ranks"


class _News(NamedTuple):
    """What a rank tells the others once a step, beside its shares of the measurements."""

    has_backward: bool
    due: set[str]
    dropped: dict[str, str]


class Crew:
    """Builds the probes that can run, calls them in order, and drops those that fail.

    A probe that fails on one rank is dropped on all, at the step's one exchange.
    """

    def __init__(
        self, setup: Setup, anatomy: Anatomy, census: Census, time: TimeBudget, outlet: Outlet
    ) -> None:
        self.frames: list[Frame] = []
        """For the steps to emit into."""
        self._setup, self._anatomy, self._census = setup, anatomy, census
        self._time, self._outlet = time, outlet
        self._ranks, self._pool = census.ranks, Pool(census.ranks)
        self._device = device_of(setup.model).type
        self._probes: dict[str, Probe] = {}
        self._trainable: dict[str, nn.Parameter] = {}
        self._frozen: list[nn.Parameter] = []
        self._out: set[str] = set()
        self._dropped: dict[str, str] = {}
        """Failures that the other ranks have not heard of."""
        self._in_step = False
        if setup.unreadable_weights:
            outlet.warn("gradients", setup.unreadable_weights)
        else:
            self._find_trainable()
        self._build()

    def before_step(self, step: Step) -> None:
        self._call(lambda probe: probe.before_step(step), step)

    def after_backward(self, step: Step) -> None:
        """Every rank calls this once a step, even for a step without a backward pass."""
        due: set[str] = set()
        if step.has_backward:
            with self._outlet.containing("gradients", self.close):
                self._follow_unfreezing(step)
            self._call(lambda probe: probe.measure(step), step)
            self._call(lambda probe: due.add(probe.name) if probe.is_due(step) else None, step)
        self._exchange(step, _News(step.has_backward, due, self._dropped))
        if not self._in_step:
            self.unhook()
            self._outlet.warn("steps", "A step ended without a backward pass that the lens saw.")
            return
        self._call(lambda probe: probe.after_backward(step), step)
        self._together(lambda probe: probe.run(step), step, _due(step, before_update=True))

    def after_step(self, step: Step) -> bool:
        """Returns whether the step was measured."""
        if self._in_step:
            self._call(lambda probe: probe.after_step(step), step)
            self._together(lambda probe: probe.run(step), step, _due(step, before_update=False))
        return self._in_step

    def save(self, checkpoint: Path) -> None:
        for probe in self._probes.values():
            with self._outlet.containing(probe.name):
                probe.save(checkpoint)

    def finish(self, step: Step) -> None:
        self._exchange(step, _News(True, set(), self._dropped))
        self._together(lambda probe: probe.finish(step), step, list(self._probes))

    def unhook(self) -> None:
        """Abandon a step that has begun."""
        for probe in self._probes.values():
            probe.unhook()

    def close(self) -> None:
        for name in list(self._probes):
            self._drop(name)
        self._ranks.close()

    def _call(self, phase: Callable[[Probe], None], step: Step) -> None:
        with self._quietly():
            for name, probe in list(self._probes.items()):
                try:
                    phase(probe)
                except Exception:  # Only now: this runs seventy times a step.
                    with self._containing(name, step):
                        raise

    def _together(self, work: Callable[[Probe], None], step: Step, names: list[str]) -> None:
        """A rank that has just dropped one of `names` still takes part, to say so."""
        for name in names:
            if self._ranks.lost or (name not in self._probes and name not in self._dropped):
                continue
            with self._quietly(), self._containing(name, step), self._ranks.together(name):
                if name in self._dropped:
                    raise NotMeasuredError(self._dropped[name])
                work(self._probes[name])

    def _exchange(self, step: Step, news: _News) -> None:
        self._dropped, self._in_step = {}, news.has_backward
        if self._ranks.lost:
            return
        self._pool.add(_RANKS, news, partial(self._hear, step))
        with self._quietly(), self._outlet.containing(_RANKS, self.close):
            for name, combine in self._pool.collect(f"step {step.number}"):
                with self._containing(name, step):
                    combine()

    def _hear(self, step: Step, everyone: list[_News]) -> None:
        self._in_step = all(news.has_backward for news in everyone)
        for rank, news in enumerate(everyone):
            for name in news.dropped.keys() & self._probes.keys():
                self._drop(name)
                self._outlet.warn(name, f"On rank {rank}: {news.dropped[name]}")
        step.due = everyone[0].due & self._probes.keys()

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """What probes work in. What they have emitted goes out afterwards."""
        with (
            torch.no_grad(),
            torch.autocast(self._device, enabled=False),
            np.errstate(all="ignore"),
        ):
            yield
        frames, self.frames[:] = list(self.frames), []
        self._outlet.write(frames)

    @contextmanager
    def _containing(self, name: str, step: Step) -> Iterator[None]:
        with self._outlet.containing(name):
            try:
                yield
            except NotMeasuredError as reason:
                step.gap(name, str(reason))
            except RankError as error:
                step.gap(name, f"It was given up: {str(error).rstrip('.')}.")
                if self._ranks.lost:
                    self.close()
                    raise
            except Exception as error:
                self._drop(name)
                self._dropped[name] = reason_for(error)
                raise

    def _follow_unfreezing(self, step: Step) -> None:
        """Take in parameters that have become trainable. One frozen again keeps its rows."""
        if self._setup.unreadable_weights or self._census.is_pipeline or self._ranks.lost:
            return
        unfrozen = any(parameter.requires_grad for parameter in self._frozen)
        if (unfrozen or step.sampled) and self._find_trainable():
            step.gap("path", "More parameters became trainable, so the path starts again here.")
            self._build()

    def _find_trainable(self) -> bool:
        """Whether the list has grown."""
        known = set(self._trainable.values())
        parameters = plain_parameters(self._anatomy.model)
        self._trainable = {n: p for n, p in parameters.items() if p.requires_grad or p in known}
        self._frozen = [p for n, p in parameters.items() if n not in self._trainable]
        return not known.issuperset(self._trainable.values())

    def _build(self) -> None:
        setup, outlet = self._setup, self._outlet
        weights = Weights(self._anatomy, self._trainable, self._census)
        copies = CopyBudget(setup.settings.snapshot_budget_gib, weights)
        subject = Subject(
            weights=weights,
            optimizer=setup.optimizer,
            settings=setup.settings,
            time=self._time,
            copies=copies,
            pool=self._pool,
            warmup_steps=setup.warmup_steps,
            compiled=setup.compiled,
            checkpoint=setup.checkpoint,
            earlier_norms=setup.earlier_norms,
        )
        blocked = obstacles(setup, weights)
        previous, self._probes = self._probes, {}
        stand_in = Step(outlet.step, False, False, self.frames)
        for kind in PROBES:
            if kind in blocked:
                outlet.gap(kind.name, blocked[kind])
            elif kind is Activations and kind.name in previous:
                # It is in the middle of a step.
                self._probes[kind.name] = previous.pop(kind.name)
                self._probes[kind.name].weights = weights
            elif kind.name not in self._out:
                with self._containing(kind.name, stand_in):
                    self._probes[kind.name] = kind(subject)
        for probe in previous.values():
            probe.unhook()
        if weights.size:
            outlet.write([weights.describe(outlet.step)])
        elif not setup.unreadable_weights:
            outlet.warn("gradients", NOTHING_TRAINABLE)

    def _drop(self, name: str) -> None:
        self._out.add(name)
        with suppress(Exception):
            self._probes.pop(name).unhook()


def _due(step: Step, *, before_update: bool) -> list[str]:
    return [k.name for k in PROBES if k.name in step.due and k.runs_before_update == before_update]
