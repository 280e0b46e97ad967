"""The loss on the plane of the path, and on a random plane."""

import pathlib
import time
from collections.abc import Iterator
from contextlib import suppress

from safetensors import SafetensorError

from trl_lens.measurements.measurement import Reading
from trl_lens.probes.budgets import Job
from trl_lens.probes.landscape.directions import RandomDirection
from trl_lens.probes.landscape.drawing import SurfaceSampler
from trl_lens.probes.landscape.slope import check_slope
from trl_lens.probes.landscape.trajectory import Path, Trajectory
from trl_lens.probes.probe import Probe, ProbeContext, Request
from trl_lens.probes.replay import replaying
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import PATH, SURFACE
from trl_lens.training.step import NotMeasuredError, Step
from trl_lens.training.weights import Direction

SAVED_PATH = "trl_lens.path"
"""Not named `.safetensors`, which loaders take for a model's weights."""
_AXES = 2
_LEAST_SNAPSHOTS, _MOST_SNAPSHOTS = 2, 12
# By then one more pass is about a hundredth of the run.
_STEPS_BEFORE_TIMING = 50


class Surfaces(Probe):
    """Draws the path's plane at its own pace or the user's, and the random one at the end.

    The random plane also stands in whenever there is no path to draw.
    """

    name = SURFACE.name
    runs_at_end = True

    def __init__(self, context: ProbeContext) -> None:
        context.require_3d()
        super().__init__(context)
        self._copies = context.copies.claim(_LEAST_SNAPSHOTS + _AXES, _MOST_SNAPSHOTS + _AXES)
        self._trajectory: Trajectory | None = None
        self._drawn: dict[str, int] = {}
        """The step at which each plane was last drawn."""
        self._steps = 0

    def prepare(self, step: Step) -> Reading | None:
        self._steps += 1
        if self._trajectory:
            return self._trajectory.reading(step.number - 1)
        # Only now is it known that there is a loss to replay.
        if not self._copies or isinstance(step.batch.probe_replay, str):
            return None
        self._trajectory = Trajectory(self.weights, step.number - 1, self._copies - _AXES)
        if self.context.setup.steps_done and not self._goes_on(self._trajectory):
            reason = "The checkpoint has no path to these weights: it starts here."
            return Reading(lambda: [step.gap(PATH.name, reason)])
        return None

    def request(self, step: Step) -> Request | None:
        if self.settings.plots_at(step.number):
            return Request(Job.SURFACE)
        if self._steps == _STEPS_BEFORE_TIMING and self.settings.time_budget and not self._drawn:
            return Request(Job.FIXED)
        return None if self.settings.plot_frequency else Request(Job.SURFACE, can_wait=True)

    def run(self, step: Step, job: Job) -> Iterator[Frame]:
        if job is Job.FIXED:
            self._time_a_point(step)
            return
        try:
            yield from self._draw(step, closing=job is Job.CLOSING)
        finally:
            if job is Job.CLOSING:  # Curvature comes next, and needs the memory.
                self.context.copies.release(self._copies)
                self._trajectory, self._copies = None, 0

    def save(self, checkpoint: pathlib.Path, steps_done: int) -> None:
        """Leave what a resumed run would need."""
        if self._trajectory and self.weights.is_whole:
            self._trajectory.save(checkpoint / SAVED_PATH, steps_done)

    def _time_a_point(self, step: Step) -> None:
        """A step's time says little: the batch may be the user's, and the weights have to move."""
        with replaying(self.weights, step.batch.probe_replay, "loss surface") as replay:
            axis: Direction = RandomDirection(self.weights, replay.centre, 0)
            if self._trajectory:
                axis = self.weights.split(next(iter(self._path(step).snapshots.values())))
            started = time.perf_counter()
            replay.loss((1, axis), (-1, axis))
            self.context.time.expect(time.perf_counter() - started, Job.SURFACE, Job.CURVATURE)

    def _draw(self, step: Step, *, closing: bool) -> Iterator[Frame]:
        with replaying(self.weights, step.batch.probe_replay, "loss surface") as replay:
            sampler = SurfaceSampler(replay, check_slope(replay), step.number)
            if step.number not in self._drawn.values():
                try:
                    yield from sampler.path_plane(self._path(step))
                    self._drawn["path"] = step.number
                except NotMeasuredError as reason:
                    yield step.gap(PATH.name, f"{reason} The random plane is drawn instead.")
            is_wanted = closing or self._drawn.get("path") != step.number
            if is_wanted and self._drawn.get("random") != step.number:
                # The room for the path's axes is free by now, if there was any.
                with self.context.copies.borrowing(_AXES, _AXES) as room:
                    yield from sampler.random_plane(keep_directions=bool(room or self._copies))
                self._drawn["random"] = step.number

    def _goes_on(self, trajectory: Trajectory) -> bool:
        if (checkpoint := self.context.setup.checkpoint) and self.weights.is_whole:
            with suppress(OSError, SafetensorError):  # Absent, or cut off by a kill.
                return trajectory.go_on_from(checkpoint / SAVED_PATH)
        return False

    def _path(self, step: Step) -> Path:
        if self._trajectory is None:
            shortage = self.context.copies.shortage(_LEAST_SNAPSHOTS + _AXES)
            raise NotMeasuredError(f"The path needs snapshots, and {shortage}.")
        return self._trajectory.path(step.number)
