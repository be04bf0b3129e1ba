"""Which projects may use which other projects' fleets."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet

from dstackd.core.models import Project
from dstackd.core.prepared import prepared
from fleets.models import Export, Fleet
from fleets.models.exports import ExportQuerySet
from fleets.statuses import FleetStatus

Projects = Collection[UUID] | QuerySet[Project]


class Loan(NamedTuple):
    fleet_id: UUID
    lender_id: UUID
    lender_name: str
    borrower_id: UUID | None  # None: every other project.

    def is_to(self, project_id: UUID) -> bool:
        return self.borrower_id in (None, project_id) and project_id != self.lender_id


def load_loans() -> list[Loan]:
    """All on the server, in one query. They are few, and without exports it reads an empty table."""
    return [
        Loan(fleet_id, lender_id, lender_name, borrower_id)
        for fleet_id, lender_id, lender_name, borrower_id, deleted_at, is_global in _loan_rows()
        if is_global or (borrower_id and not deleted_at)
    ]


@prepared
def _loan_rows() -> QuerySet[Export, Any]:
    columns = ("fleets", "project_id", "project__name", "importers", "importers__deleted_at", "is_global")
    return Export.objects.filter(fleets__status=FleetStatus.ACTIVE).values_list(*columns)


def domain_of(project_id: UUID) -> list[UUID]:
    """The project and all that shared fleets connect it with, directly or not. Sorted."""
    neighbours: defaultdict[UUID, set[UUID]] = defaultdict(set)
    for loan in load_loans():
        if loan.borrower_id is None:
            return sorted({project_id, *Project.objects.existing().values_list("id", flat=True)})
        neighbours[loan.lender_id].add(loan.borrower_id)
        neighbours[loan.borrower_id].add(loan.lender_id)
    domain, unvisited = {project_id}, [project_id]
    while unvisited:
        found = neighbours[unvisited.pop()] - domain
        domain |= found
        unvisited += found
    return sorted(domain)


def imports_of(projects: Projects) -> ExportQuerySet:
    """The exports that any of these projects imports."""
    others = Project.objects.filter(id__in=projects).exclude(id=OuterRef("project_id"))
    naming_them = Export.objects.filter(importers__in=projects).values("id")
    return Export.objects.existing().filter(Q(id__in=naming_them) | Q(Exists(others), is_global=True))


def imported_fleet_ids(projects: Projects) -> QuerySet[Fleet, UUID]:
    """For a subquery."""
    fleets = Fleet.objects.filter(exports__in=imports_of(projects), status=FleetStatus.ACTIVE)
    return fleets.values_list("id", flat=True)
