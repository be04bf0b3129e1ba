"""What applying a spec would do. A plan changes nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from django.utils import timezone

from backends.market import Match, Matches
from backends.offers import Offer
from dstackd.core.models import Project, User
from fleets.capacity import load_capacity
from fleets.cloud.market import load_market
from fleets.decisions.capacity import imagined_fleet
from runs.actions import runs_named
from runs.admission import admit, admit_as_given
from runs.code import check_login
from runs.decisions.candidates import Candidate, Supply, find_candidates
from runs.decisions.demand import Asker, Demand
from runs.decisions.updates import frozen_changes
from runs.job_specs import JobSpec, build_demand, build_job_specs
from runs.models import Run
from runs.services.groups import groups_of
from runs.specs.run import RunSpec
from runs.specs.service import ServiceConfiguration
from runs.supply import load_supply
from runs.uploads import check_archives

_BEST_FIRST = ("idle", "busy", "not_available")


@dataclass(frozen=True)
class PlanOffer:
    offer: Offer
    availability: str
    blocks: int = 1
    total_blocks: int = 1
    zones: Sequence[str | None] = ()

    @classmethod
    def of(cls, match: Match) -> "PlanOffer":
        return cls(match.offer, match.availability, zones=match.zones)


@dataclass(frozen=True)
class PlanOffers:
    """Existing instances, then the clouds' offers. Those may be very many, and are built only as read."""

    existing: Sequence[PlanOffer]
    cloud: Matches

    def __len__(self) -> int:
        return len(self.existing) + len(self.cloud)

    def __iter__(self) -> Iterator[PlanOffer]:
        return chain(self.existing, map(PlanOffer.of, self.cloud))

    def __reversed__(self) -> Iterator[PlanOffer]:
        return chain(map(PlanOffer.of, reversed(self.cloud)), reversed(self.existing))

    @property
    def max_price(self) -> float | None:
        prices = [self.cloud.max_price, *(each.offer.price for each in self.existing)]
        return max((price for price in prices if price is not None), default=None)


@dataclass(frozen=True)
class PartPlan:
    """For a task's jobs, or for one group of a service."""

    job_specs: Sequence[JobSpec]
    offers: PlanOffers
    why_no_offers: str
    backend_problems: Sequence[str]


@dataclass(frozen=True)
class Plan:
    effective_spec: RunSpec
    current: Run | None
    is_update: bool
    parts: Sequence[PartPlan]


def plan_run(
    project: Project, spec: RunSpec, user: User, *, offers_only: bool = False, whole_offers: bool = False
) -> Plan:
    """With `offers_only`, no policy is asked, and a spec that names no fleet sees offers that none takes."""
    spec = (admit_as_given if offers_only else admit)(spec, project, user)
    current = next(iter(runs_named(project.id, spec.run_name or "")), None)
    is_update = (
        current is not None and current.finished_at is None and not frozen_changes(current.run_spec, spec)
    )
    if not is_update:  # The client uploads a repo's code only after the plan, so that is checked at apply.
        check_login(spec, project, user)
        check_archives(spec, user)
    if isinstance(spec.configuration, ServiceConfiguration):
        parts = [([group.job_spec(0)], group.demand) for group in groups_of(spec).values()]
    else:
        parts = [(build_job_specs(spec), build_demand(spec))]
    now = timezone.now()
    supply = load_supply(project.id, load_capacity(project.id), [demand for _, demand in parts], now=now)
    if offers_only and not supply.market.stalls:  # With a cloud fleet, it is loaded already.
        supply = replace(supply, market=load_market(project.id, now=now))
    supply = replace(supply, market=replace(supply.market, shows_whole=whole_offers))
    asker = Asker(project.name, user.is_global_admin, current.fleet_id if current and is_update else None)
    return Plan(spec, current, is_update, [_plan_part(*part, asker, supply, offers_only) for part in parts])


def _plan_part(
    job_specs: Sequence[JobSpec], demand: Demand, asker: Asker, supply: Supply, offers_only: bool
) -> PartPlan:
    if offers_only and not demand.fleets:
        as_they_are = [replace(fleet, growth=None) for fleet in supply.fleets]
        candidates = find_candidates(
            demand, asker, replace(supply, fleets=as_they_are, may_create_fleets=False)
        )
        supply = Supply([imagined_fleet()], supply.market, supply.volumes)
        launchers = find_candidates(demand, asker, supply)
    else:
        launchers = candidates = find_candidates(demand, asker, supply)
    existing = [offer for candidate in candidates.fleets for offer in _existing_offers(candidate)]
    existing.sort(key=lambda each: (_BEST_FIRST.index(each.availability), each.offer.price))
    offers = PlanOffers(existing, _cloud_offers(launchers.fleets))
    why_none = (launchers if supply.market.stalls else candidates).why_none
    return PartPlan(job_specs, offers, "" if offers else why_none, supply.market.troubles)


def _existing_offers(candidate: Candidate) -> Iterator[PlanOffer]:
    for host in candidate.hosts:
        free_now = candidate.blocks_on(host, host.free_blocks)
        if blocks := free_now or candidate.blocks_on(host, host.layout.all_blocks):
            availability = "not_available" if host.trouble else "idle" if free_now else "busy"
            yield PlanOffer(host.offer_of(blocks), availability, len(blocks), host.total_blocks)


def _cloud_offers(candidates: Sequence[Candidate]) -> Matches:
    """Those of the fleet that would launch: the one with room and the cheapest offer."""
    ranked = [
        (candidate.cheapest.price if candidate.cheapest else math.inf, position, offers)
        for position, candidate in enumerate(candidates)
        if (growth := candidate.fleet.growth)
        and (growth.room != 0 or growth.leaving)
        and (offers := candidate.offers)
    ]
    return min(ranked)[-1] if ranked else Matches(())
