"""Finding all the rows that a request names, or refusing it for those that are missing."""

from collections.abc import Collection
from typing import TypeVar
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.errors import NotFound
from dstackd.core.models import Project, Stateful
from dstackd.core.text import quoted
from fleets.models import Instance
from fleets.models.machines import InstanceQuerySet

Row = TypeVar("Row", bound=Stateful)


def find_named(rows: QuerySet[Row], project: Project, names: Collection[str]) -> list[Row]:
    """`rows` are the project's."""
    found = list(rows.filter(name__in=names))
    if missing := set(names) - {row.name for row in found}:
        kind = rows.model.KIND.capitalize()
        raise NotFound(f"{kind} {quoted(sorted(missing))} does not exist in project '{project}'.")
    return found


def find_instances(rows: InstanceQuerySet, project: Project, ids: Collection[UUID]) -> list[Instance]:
    """`rows` are the project's."""
    found = list(rows.listed().existing().filter(id__in=ids))
    if missing := set(map(str, ids)) - {str(row.id) for row in found}:
        raise NotFound(f"Instance '{min(missing)}' does not exist in project '{project}'.")
    return found
