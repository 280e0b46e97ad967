"""Takes a run's orders, records each, and keeps what they ask for."""

import time

from trl_lens.probes.probe import Step
from trl_lens.ranks.group import Ranks
from trl_lens.recorder.outlet import Outlet, logger
from trl_lens.recorder.setup import Setup
from trl_lens.schema.tables import EVENTS, SURFACE
from trl_lens.steering.inbox import Inbox
from trl_lens.steering.orders import Action, Order

# Listing a folder on a network's disk can take longer than a step.
_SECONDS_BETWEEN_LOOKS = 1.0


class Steering:
    """Without `allow_control` it has no inbox, and so never changes anything.

    With it, the first rank reads the inbox and tells the others, in one more message a step.
    """

    def __init__(self, setup: Setup, ranks: Ranks, outlet: Outlet) -> None:
        self.settings = setup.settings
        """As the orders so far have left them."""
        self.rate_factor = 1.0
        """What this step's orders multiply the learning rate by."""
        self.wants_stop = False
        self._setup, self._ranks, self._outlet = setup, ranks, outlet
        self._next_look = 0.0
        self._inbox: Inbox | None = None
        if setup.settings.allow_control and ranks.index == 0:
            with outlet.containing("control", self.close):
                self._inbox = Inbox(setup.folder, setup.start)
                self._inbox.open()

    def take_orders(self, step: Step) -> None:
        """Call once the optimiser has stepped, and before the probes hear of it."""
        self.rate_factor = 1.0
        if not self.settings.allow_control or self._ranks.lost:
            return
        own: list[Order | None] = []
        if self._inbox and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            with self._outlet.containing("control", self.close):
                own = list(self._inbox.take())
        with self._outlet.containing("control", self.close):
            for order in self._ranks.gather(own, "orders")[0]:
                if order is None:
                    self._record(step, "refused", "A file in the inbox was not an order.")
                elif reason := self._why_not(order.action):
                    self._record(step, "refused", f"{order}: {reason}")
                else:
                    self._obey(order, step)
                    self._record(step, "steered", str(order))

    def close(self) -> None:
        inbox, self._inbox = self._inbox, None
        if inbox:
            inbox.close()

    def _obey(self, order: Order, step: Step) -> None:
        match order.action:
            case Action.SURFACE:
                step.due.add(SURFACE.name)
                step.wants_surface = True
            case Action.SAMPLE_EVERY:
                pace = {"sample_every": int(order.value or 1)}
                self.settings = self.settings.model_copy(update=pace)
            case Action.SCALE_LR:
                self.rate_factor *= order.value or 1
            case Action.STOP:
                self.wants_stop = True

    def _why_not(self, action: Action) -> str | None:
        setup = self._setup
        if action is Action.SURFACE and not self.settings.enable_3d:
            return "Surfaces are switched off by enable_3d=False."
        if action is Action.STOP and not setup.can_stop:
            return "Only a Trainer can be told to save and stop."
        if action is Action.SCALE_LR and any(
            group.get("lr") is None for group in setup.optimizer.param_groups
        ):
            return "This optimiser sets its own rate."
        hidden = setup.unreadable_weights or setup.storage.opaque
        return hidden if action in (Action.SURFACE, Action.SCALE_LR) else None

    def _record(self, step: Step, kind: str, detail: str) -> None:
        if self._outlet.speaks:
            logger.warning("trl-lens: %s at step %d: %s", kind, step.number, detail)
        self._outlet.write([EVENTS.at(step.number, kind=kind, detail=detail, time=time.time())])
