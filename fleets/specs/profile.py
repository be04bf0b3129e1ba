"""Profiles: where and when work may run, and what happens when it cannot."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from backends.matching import OfferFilter
from backends.options import BackendOptionsList
from backends.types import BackendType
from dstackd.core.specs.base import ShorthandSpec, Spec
from dstackd.core.specs.durations import Duration, DurationOrOff, IdleDuration
from dstackd.core.specs.references import EntityReference
from dstackd.core.specs.scalars import Count, NonEmptyText
from dstackd.core.specs.schemas import TEXT, Shorthand, text_like
from dstackd.core.specs.tags import Tags
from dstackd.core.specs.unions import one_of

MIN_UTILIZATION_WINDOW = 5 * 60
MAX_CRON_EXPRESSIONS = 100
# The rarest date, 29 February on a given weekday, comes round within 40 years. Without an end, the search
# for one that never comes would go on to the year 9999.
_CRON_HORIZON = timedelta(days=41 * 365)


class SpotPolicy(StrEnum):
    SPOT = "spot"
    ON_DEMAND = "on-demand"
    AUTO = "auto"


class CreationPolicy(StrEnum):
    REUSE = "reuse"
    REUSE_OR_CREATE = "reuse-or-create"


class StartupOrder(StrEnum):
    ANY = "any"
    MASTER_FIRST = "master-first"
    WORKERS_FIRST = "workers-first"


class StopCriteria(StrEnum):
    ALL_DONE = "all-done"
    MASTER_DONE = "master-done"


class RetryEvent(StrEnum):
    NO_CAPACITY = "no-capacity"
    INTERRUPTION = "interruption"
    ERROR = "error"


class RetrySpec(Spec):
    on_events: Annotated[list[RetryEvent], Field(min_length=1)] | None = None
    duration: Duration | None = None


class UtilizationPolicy(Spec):
    min_gpu_utilization: Annotated[int, Field(ge=0, le=100)]
    time_window: Annotated[Duration, Field(ge=MIN_UTILIZATION_WINDOW)]


def _cron_trigger(expression: str) -> Any:
    # Imported late, as few runs have a schedule and every process would pay for it at start-up.
    from apscheduler.triggers.cron import CronTrigger

    return CronTrigger.from_crontab(expression, timezone=UTC)


def _check_cron(expression: str) -> str:
    try:
        _cron_trigger(expression)
    except ValueError:
        raise ValueError(
            "Not a cron expression. Write minute, hour, day, month and weekday, as in `30 2 * * mon-fri`"
        ) from None
    return expression


class Schedule(Spec):
    """Times are in UTC. Unlike in classic cron, weekday 0 is Monday, and day and weekday must both match."""

    cron: Annotated[
        list[Annotated[str, AfterValidator(_check_cron)]],
        Field(min_length=1, max_length=MAX_CRON_EXPRESSIONS),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Shorthand(text_like("30 2 * * mon-fri")),
    ]

    def next_after(self, moment: datetime) -> datetime | None:
        """Return the first trigger strictly after `moment`, in UTC, or None if there will never be one."""
        earliest = moment.astimezone(UTC) + timedelta(microseconds=1)
        times: list[datetime | None] = []
        for trigger in map(_cron_trigger, self.cron):
            trigger.end_date = earliest + _CRON_HORIZON
            times.append(trigger.get_next_fire_time(None, earliest))
        return min(filter(None, times), default=None)


class InstanceByName(ShorthandSpec):
    """Shorthand: the name."""

    SHORTHAND = (TEXT,)

    name: NonEmptyText

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class InstanceByHostname(Spec):
    hostname: NonEmptyText


class InstanceByNumber(Spec):
    fleet: EntityReference
    instance: Count


def _choose_selector(value: Any) -> type[Spec]:
    if isinstance(value, str):
        return InstanceByName
    for selector in (InstanceByName, InstanceByHostname, InstanceByNumber):
        if isinstance(value, dict) and value.keys() & selector.model_fields.keys():
            return selector
    raise ValueError("Select an instance by `name`, by `hostname`, or by `fleet` and `instance`")


InstanceSelector = Annotated[InstanceByName | InstanceByHostname | InstanceByNumber, one_of(_choose_selector)]
Retry = Annotated[RetrySpec | bool, one_of(lambda value: RetrySpec if isinstance(value, dict) else bool)]


class ProvisioningParams(Spec):
    """The fields of a profile that a fleet's configuration has too. None leaves the choice open."""

    backends: list[BackendType] | None = None
    regions: list[str] | None = None
    availability_zones: list[str] | None = None
    instance_types: list[str] | None = None
    reservation: str | None = None
    spot_policy: SpotPolicy | None = None
    retry: Retry | None = None
    max_price: Annotated[float, Field(gt=0)] | None = None
    idle_duration: IdleDuration = None
    tags: Tags | None = None
    backend_options: BackendOptionsList | None = None


class ProfileParams(ProvisioningParams):
    """The fields of a profile that a run's configuration has too."""

    max_duration: DurationOrOff = None
    stop_duration: DurationOrOff = None
    creation_policy: CreationPolicy | None = None
    utilization_policy: UtilizationPolicy | None = None
    startup_order: StartupOrder | None = None
    stop_criteria: StopCriteria | None = None
    schedule: Schedule | None = None
    fleets: list[EntityReference] | None = None
    instances: Annotated[list[InstanceSelector], Field(min_length=1)] | None = None


class Profile(ProfileParams):
    name: str = ""
    default: bool = False

    @property
    def offer_filter(self) -> OfferFilter:
        spot = None if self.spot_policy is SpotPolicy.AUTO else self.spot_policy is SpotPolicy.SPOT
        same = {name: getattr(self, name) for name in OfferFilter.model_fields if name != "spot"}
        return OfferFilter(spot=spot, **same)

    def overridden_by(self, configuration: ProvisioningParams) -> "Profile":
        """Return a copy in which each field that the configuration sets has the configuration's value."""
        values = {field: getattr(configuration, field, None) for field in ProfileParams.model_fields}
        return self.model_copy(update={field: value for field, value in values.items() if value is not None})
