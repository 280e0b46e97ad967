"""The loss on the plane of the path, and on a random plane."""

import pathlib
import time
from contextlib import suppress

from safetensors import SafetensorError

from trl_lens.probes.bench import bench_for
from trl_lens.probes.budgets import Job
from trl_lens.probes.landscape.directions import RandomDirection
from trl_lens.probes.landscape.drawing import Easel
from trl_lens.probes.landscape.slope import check_slope
from trl_lens.probes.landscape.trajectory import Path, Trajectory
from trl_lens.probes.probe import NotMeasuredError, Probe, Step, Subject
from trl_lens.probes.weights import Direction
from trl_lens.schema.tables import PATH, SURFACE

_SAVED_PATH = "trl_lens.path"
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

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._copies = subject.copies.claim(_LEAST_SNAPSHOTS + _AXES, _MOST_SNAPSHOTS + _AXES)
        self._trajectory: Trajectory | None = None
        self._drawn: set[str] = set()
        """The planes of the newest step."""
        self._steps = 0
        self._has_drawn = False

    def measure(self, step: Step) -> None:
        self._steps += 1
        if self._trajectory:
            self._trajectory.settle(has_waited=True)
        # Only now is it known that there is a loss to replay. The weights have not moved yet.
        elif self._copies and not isinstance(step.backward.probe_replay, str):
            snapshots = self._copies - _AXES
            self._trajectory = Trajectory(
                self.weights, self.subject.pool, step.number - 1, snapshots
            )
            if self.subject.checkpoint and not self._goes_on(self._trajectory):
                step.gap(PATH.name, "The checkpoint has no path to these weights: it starts here.")

    def is_due(self, step: Step) -> bool:
        settings = self.subject.settings
        if self._is_timing(step):
            return True
        if settings.plot_frequency is None:
            return self.subject.time.allows(Job.SURFACE)
        return settings.plots_at(step.number)

    def after_step(self, step: Step) -> None:
        self._drawn.clear()
        if self._trajectory:
            self._trajectory.record(step.number)

    def run(self, step: Step) -> None:
        if self._is_timing(step):
            self._time_a_point(step)
            return
        self._has_drawn = True
        with self.subject.time.spending(Job.SURFACE):
            self._draw(step, closing=False)

    def save(self, checkpoint: pathlib.Path) -> None:
        if self._trajectory and self.weights.is_whole:
            self._trajectory.save(checkpoint / _SAVED_PATH)

    def finish(self, step: Step) -> None:
        try:
            self._draw(step, closing=True)
        finally:
            self.subject.copies.release(self._copies)
            self._trajectory, self._copies = None, 0

    def _is_timing(self, step: Step) -> bool:
        """Every rank has the same answer."""
        settings = self.subject.settings
        if self._steps != _STEPS_BEFORE_TIMING or self._has_drawn or not settings.time_budget:
            return False
        return not (step.wants_surface or settings.plots_at(step.number))

    def _time_a_point(self, step: Step) -> None:
        """A step's time says little: the batch may be the user's, and the weights have to move."""
        with bench_for(self.weights, step.backward.probe_replay, "loss surface") as bench:
            axis: Direction = RandomDirection(self.weights, bench.centre, 0)
            if self._trajectory:
                axis = self.weights.split(next(iter(self._path().snapshots.values())))
            started = time.perf_counter()
            bench.loss((1, axis), (-1, axis))
            self.subject.time.expect(time.perf_counter() - started, Job.SURFACE, Job.CURVATURE)

    def _draw(self, step: Step, *, closing: bool) -> None:
        with bench_for(self.weights, step.backward.probe_replay, "loss surface") as bench:
            easel = Easel(bench, check_slope(bench), step.number)
            if not self._drawn:
                try:
                    step.frames += easel.path_plane(self._path())
                    self._drawn.add("path")
                except NotMeasuredError as reason:
                    step.gap(PATH.name, f"{reason} The random plane is drawn instead.")
            if "random" not in self._drawn and (closing or not self._drawn):
                # The room for the path's axes is free by now, if there was any.
                with self.subject.copies.borrowing(_AXES, _AXES) as room:
                    step.frames += easel.random_plane(keep_directions=bool(room or self._copies))
                self._drawn.add("random")

    def _goes_on(self, trajectory: Trajectory) -> bool:
        if self.subject.checkpoint and self.weights.is_whole:
            with suppress(OSError, SafetensorError):  # Absent, or cut off by a kill.
                return trajectory.go_on_from(self.subject.checkpoint / _SAVED_PATH)
        return False

    def _path(self) -> Path:
        if self._trajectory is None:
            shortage = self.subject.copies.shortage(_LEAST_SNAPSHOTS + _AXES)
            raise NotMeasuredError(f"The path needs snapshots, and {shortage}.")
        return self._trajectory.path()
