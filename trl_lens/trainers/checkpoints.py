"""Acts just before a trainer saves: notes the weights, and stops the run if it was asked to."""

from contextlib import suppress

from transformers import Trainer, TrainerControl

from trl_lens.diagnosis.finding import Finding
from trl_lens.numerics.tensors import norms
from trl_lens.recorder.outlet import logger
from trl_lens.trainers import scale_out
from trl_lens.trainers.starts import note_weights


class CheckpointGuard:
    """Every rank has one. Only the first has findings, and the others follow it."""

    def __init__(self, trainer: Trainer, *, stop_on_critical: bool) -> None:
        self._trainer = trainer
        self._may_stop = stop_on_critical
        self._stopped = False

    def check(self, control: TrainerControl, critical: Finding | None) -> None:
        """Call after each step and each epoch, which is when the Trainer decides to save."""
        trainer = self._trainer
        # With save_strategy="best", an evaluation decides it.
        may_save = control.should_save or control.should_evaluate
        if self._may_stop and not self._stopped:
            reason = critical.rule if critical else None
            if reason is None and may_save and self._weights_are_broken():
                reason = "the weights are not finite"
            self._stopped = scale_out.as_first_rank_says(reason is not None, trainer.args.device)
            if reason:
                logger.warning(
                    "trl-lens: stop_on_critical ends the run, without a save: %s.", reason
                )
        if self._stopped:
            control.should_training_stop = True
            control.should_save = control.should_evaluate = False
        elif may_save:
            # Without the note, a later resume has one figure less to be checked by.
            with suppress(Exception):
                note_weights(trainer.state, trainer.model_wrapped)

    def _weights_are_broken(self) -> bool:
        model = self._trainer.model_wrapped
        if scale_out.why_unreadable(model):
            return False
        return (
            not norms([p.detach() for p in model.parameters() if p.requires_grad]).isfinite().all()
        )
