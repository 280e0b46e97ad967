"""A loss that has stopped falling where the ground curves down.

The loss is flat, and the Hessian's lowest eigenvalue is negative and at least a quarter of the top
one in size. It needs `enable_3d`. Do not start successive layers near zero.
"""

from trl_lens.diagnosis.course import course_of
from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.tables import CURVATURE

# A trained network keeps some small negative eigenvalues. A saddle's rivals the top one.
_SHARE_OF_TOP = 0.25
_CONVERGED_GAIN = 0.5


def judge(history: History) -> Finding | None:
    if not (probes := history.rows(CURVATURE)):
        raise NotCheckedError("The run has no record of curvature.")
    course, ground = course_of(history), probes[-1]
    steep = ground["bottom"] < -_SHARE_OF_TOP * abs(ground["top"])
    if ground["shape"] != "saddle" or not steep or course.gain > _CONVERGED_GAIN:
        return None
    if (since := course.flat_since()) is None:
        return None
    return Finding(
        Severity.WARNING,
        since,
        "Training is stuck at a saddle: there is a way down, but hardly any slope.",
        f"The {course.metric} is flat at {course.sign * course.late.level:.4g}. The gradient's "
        f"norm is {ground['grad_norm']:.2g}, and the Hessian's eigenvalues run from "
        f"{ground['bottom']:.3g} to {ground['top']:.3g}.",
        f"Do not start successive layers near zero. Raise {history.rate_setting}, or use Adam.",
    )
