"""Every probe, in the order in which they run."""

from trl_lens.probes.accumulation import Accumulation
from trl_lens.probes.activations import Activations
from trl_lens.probes.capacity import Capacity
from trl_lens.probes.gradients import Gradients
from trl_lens.probes.incidents.incidents import Incidents
from trl_lens.probes.landscape.curvature import Curvature
from trl_lens.probes.landscape.surfaces import Surfaces
from trl_lens.probes.membership import Membership
from trl_lens.probes.noise import Noise
from trl_lens.probes.objectives import Objectives
from trl_lens.probes.policy import Policy
from trl_lens.probes.probe import Probe
from trl_lens.probes.rate import Rate
from trl_lens.probes.supervision import Supervision
from trl_lens.probes.updates import Updates

# `Gradients` is first since others read its norms. `Curvature` follows `Surfaces` since, at the
# end, it needs the memory that the snapshots give up.
PROBES: tuple[type[Probe], ...] = (
    Gradients,
    Noise,
    Activations,
    Updates,
    Policy,
    Supervision,
    Membership,
    Capacity,
    Incidents,
    Accumulation,
    Objectives,
    Rate,
    Surfaces,
    Curvature,
)

NEED_3D = (Surfaces, Curvature)
NEED_REPLAYS = (Accumulation, Objectives, Rate, *NEED_3D)
NEED_WEIGHTS = (Noise, Updates, Incidents, *NEED_REPLAYS)
