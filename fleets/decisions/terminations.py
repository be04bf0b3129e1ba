from enum import StrEnum


class Termination(StrEnum):
    """Why an instance ends. The last four are not among dstack's, but its clients take any."""

    BY_USER = "terminated_by_user"
    ERROR = "error"
    IDLE = "idle_timeout"
    NOT_UP_IN_TIME = "provisioning_timeout"
    NO_LONGER_AWAITED = "job_finished"
    UNREACHABLE = "unreachable"
    NO_OFFERS = "no_offers"
    FIRST_FAILED = "master_failed"
    OVER_MAX = "max_instances_limit"
    MISMATCH = "fleet_spec_mismatch"
    INTERRUPTED = "interrupted"
    VANISHED = "vanished"
    BAD_IMAGE = "bad_image"
    OVER_BUDGET = "over_budget"


# A fleet shows an instance that ended so until it is applied again, or adds another.
SET_UP_FAILURES = (
    Termination.ERROR,
    Termination.NOT_UP_IN_TIME,
    Termination.NO_OFFERS,
    Termination.FIRST_FAILED,
)
