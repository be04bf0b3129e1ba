"""What applying a spec would do. A plan changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

from dstackd.core.models import Project, User
from fleets.allocations import load_capacity
from runs.admission import admit
from runs.code import check_login
from runs.decisions.demand import Asker, Candidate, find_candidates
from runs.decisions.placement import Seat
from runs.decisions.updates import frozen_changes
from runs.job_specs import build_demand
from runs.models import Run
from runs.specs.run import RunSpec
from runs.uploads import check_archives

_BEST_FIRST = ("idle", "busy", "not_available")


@dataclass(frozen=True)
class SeatOffer:
    seat: Seat
    availability: str


@dataclass(frozen=True)
class Plan:
    effective_spec: RunSpec
    current: Run | None
    is_update: bool
    offers: list[SeatOffer]
    why_no_offers: str


def plan_run(project: Project, spec: RunSpec, user: User) -> Plan:
    spec = admit(spec, project, user)
    current = project.runs.existing().filter(name=spec.run_name or "").with_names().first()
    is_update = (
        current is not None and current.finished_at is None and not frozen_changes(current.run_spec, spec)
    )
    if not is_update:  # The client uploads a repo's code only after the plan, so that is checked at apply.
        check_login(spec, project, user)
        check_archives(spec, user)
    asker = Asker(project.name, may_use_local=user.is_global_admin)
    candidates = find_candidates(build_demand(spec), asker, load_capacity(project.id))
    offers = [offer for candidate in candidates.fleets for offer in _offers(candidate)]
    offers.sort(key=lambda offer: (_BEST_FIRST.index(offer.availability), offer.seat.price))
    return Plan(spec, current, is_update, offers, candidates.why_none)


def _offers(candidate: Candidate) -> Iterator[SeatOffer]:
    for host in candidate.hosts:
        free_now = candidate.blocks_on(host, host.free_blocks)
        if blocks := free_now or candidate.blocks_on(host, host.layout.all_blocks):
            yield SeatOffer(
                Seat(host, blocks), "not_available" if host.trouble else "idle" if free_now else "busy"
            )
