"""Which probes cannot run on a model, and why."""

from trl_lens.probes.activations import Activations
from trl_lens.probes.catalogue import NEED_3D, NEED_REPLAYS, NEED_WEIGHTS
from trl_lens.probes.membership import Membership
from trl_lens.probes.noise import Noise
from trl_lens.probes.probe import Probe
from trl_lens.probes.weights import Weights
from trl_lens.recorder.setup import Setup

NOTHING_TRAINABLE = "The model has no trainable parameter."
NO_BLOCKS = (
    "No repeated blocks were found in the model. If it has some, name them with a pattern such as "
    'blocks="transformer.h.{layer}".'
)


def obstacles(setup: Setup, weights: Weights) -> dict[type[Probe], str]:
    """The same on every rank. Of a probe's reasons, the first is given."""
    has_blocks = any(weights.ranks.gather(bool(weights.anatomy.blocks), "the blocks"))
    reasons: list[tuple[tuple[type[Probe], ...], str | None]] = [
        (NEED_3D, None if setup.settings.enable_3d else "It is switched off by enable_3d=False."),
        ((*NEED_WEIGHTS, Membership), setup.unreadable_weights),
        (NEED_WEIGHTS, None if weights.size else NOTHING_TRAINABLE),
        (NEED_REPLAYS, weights.unreplayable),
        ((Noise, Membership), setup.storage.opaque),
        ((Noise,), None if weights.is_whole else "No rank sees one batch's whole gradient."),
        ((Activations,), setup.untraceable if has_blocks else NO_BLOCKS),
    ]
    return {kind: reason for kinds, reason in reversed(reasons) if reason for kind in kinds}
