"""The probes of one run."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import nn

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.anatomy.names import plain_parameters
from trl_lens.probes.activations import Activations
from trl_lens.probes.budgets import CopyBudget, TimeBudget
from trl_lens.probes.catalogue import NEED_3D, NEED_WEIGHTS, PROBES
from trl_lens.probes.probe import NotMeasuredError, Probe, Step, Subject
from trl_lens.probes.weights import Weights
from trl_lens.recorder.outlet import Outlet
from trl_lens.recorder.setup import Setup


class Crew:
    """Builds the probes that can run, calls them in order, and drops those that fail."""

    def __init__(self, setup: Setup, anatomy: Anatomy, time: TimeBudget, outlet: Outlet) -> None:
        self._setup, self._anatomy, self._time, self._outlet = setup, anatomy, time, outlet
        self._device = setup.device.type
        self._probes: dict[type[Probe], Probe] = {}
        self._trainable: dict[str, nn.Parameter] = {}
        self._frozen: list[nn.Parameter] = []
        self._out: set[type[Probe]] = set()
        for kind, reason in self._obstacles().items():
            self._out.add(kind)
            outlet.gap(kind.name, reason)
        if setup.unreadable_weights:
            outlet.warn("gradients", setup.unreadable_weights)
        else:
            self._find_trainable()
            if not self._trainable:
                outlet.warn("gradients", "The model has no trainable parameter.")
        self._build()

    def call(self, phase: Callable[[Probe], Callable[[Step], None]], step: Step) -> set[str]:
        """Run one phase of each probe, pass on what they emit, and return those tables' names."""
        with (
            torch.no_grad(),
            torch.autocast(self._device, enabled=False),
            np.errstate(all="ignore"),
        ):
            for kind, probe in list(self._probes.items()):
                with self._outlet.containing(probe.name, partial(self._drop, kind)):
                    try:
                        phase(probe)(step)
                    except NotMeasuredError as reason:
                        step.gap(probe.name, str(reason))
        frames, step.frames = step.frames, []
        self._outlet.write(frames)
        return {frame.table for frame in frames}

    def follow_unfreezing(self, step: Step) -> None:
        """Take in parameters that have become trainable. One frozen again keeps its rows."""
        unfrozen = any(parameter.requires_grad for parameter in self._frozen)
        if self._setup.unreadable_weights or not (unfrozen or step.sampled):
            return
        if self._find_trainable():
            step.gap("path", "More parameters became trainable, so the path starts again here.")
            self._build()

    def unhook(self) -> None:
        """Abandon a step that has begun."""
        for probe in self._probes.values():
            probe.unhook()

    def close(self) -> None:
        for kind in list(self._probes):
            self._drop(kind)

    def _obstacles(self) -> dict[type[Probe], str]:
        setup = self._setup
        found: dict[type[Probe], str] = {}
        if setup.unreadable_weights:
            found |= dict.fromkeys(NEED_WEIGHTS, setup.unreadable_weights)
        if not setup.settings.enable_3d:
            found |= dict.fromkeys(NEED_3D, "It is switched off by enable_3d=False.")
        if not self._anatomy.blocks:
            found[Activations] = (
                "No repeated blocks were found in the model. If it has some, name them with a "
                'pattern such as blocks="transformer.h.{layer}".'
            )
            self._outlet.warn(Activations.name, found[Activations])
        elif setup.untraceable:
            found[Activations] = setup.untraceable
        return found

    def _find_trainable(self) -> bool:
        """Whether the list has grown."""
        known = set(self._trainable.values())
        parameters = plain_parameters(self._anatomy.model)
        self._trainable = {n: p for n, p in parameters.items() if p.requires_grad or p in known}
        self._frozen = [p for n, p in parameters.items() if n not in self._trainable]
        return not known.issuperset(self._trainable.values())

    def _build(self) -> None:
        setup = self._setup
        weights = Weights(self._anatomy, self._trainable)
        copy_bytes = weights.size * weights.dtype.itemsize
        copies = CopyBudget(setup.settings.snapshot_budget_gib, copy_bytes)
        subject = Subject(
            weights, setup.optimizer, setup.settings, self._time, copies, setup.warmup_steps
        )
        previous, self._probes = self._probes, {}
        for kind in PROBES:
            if kind is Activations and kind in previous:
                # It does not depend on what is trainable, and is in the middle of a step.
                self._probes[kind] = previous.pop(kind)
            elif kind not in self._out and (weights.size or kind not in NEED_WEIGHTS):
                with self._outlet.containing(kind.name, partial(self._out.add, kind)):
                    self._probes[kind] = kind(subject)
        for probe in previous.values():
            probe.unhook()
        if weights.size:
            self._outlet.write([weights.describe(self._outlet.step)])

    def _drop(self, kind: type[Probe]) -> None:
        self._out.add(kind)
        with suppress(Exception):
            self._probes.pop(kind).unhook()
