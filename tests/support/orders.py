"""Sends orders to a Trainer's run at set steps."""

from transformers import TrainerCallback

from trl_lens.cli import app


class OrdersAt(TrainerCallback):
    def __init__(self, folder, orders):
        self._folder, self._orders = folder, orders

    def on_optimizer_step(self, args, state, control, **_):
        if state.is_world_process_zero and (order := self._orders.get(state.global_step + 1)):
            app(["control", str(self._folder), *order.split()], standalone_mode=False)
