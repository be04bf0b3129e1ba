"""Exports and imports. No fleet or gateway is shared between projects, so there are none."""

from typing import Annotated, NoReturn

from pydantic import Field

from dstackd.core.api.routes import READERS, ProjectCall, Routes, at_least
from dstackd.core.api.wire import Body, Json, Names
from dstackd.core.errors import NotFound, Refused
from dstackd.core.models import ProjectRole

ADMINS = at_least(ProjectRole.ADMIN)

# A bare list, which every client reads. Only the newest also reads one that is wrapped in a mapping.
Nothing = Annotated[list[Json], Field(max_length=0)]

routes = Routes()


class ExportBody(Body):
    name: str


class CreateExportBody(ExportBody):
    is_global: bool = False
    importer_projects: Names = []
    exported_fleets: Names = []
    exported_gateways: Names = []


class UpdateExportBody(ExportBody):
    set_global: bool = False
    unset_global: bool = False
    add_importer_projects: Names = []
    remove_importer_projects: Names = []
    add_exported_fleets: Names = []
    remove_exported_fleets: Names = []
    add_exported_gateways: Names = []
    remove_exported_gateways: Names = []


class DeleteImportBody(Body):
    export_name: str
    export_project_name: str


@routes.project("exports/list", READERS)
def list_exports(call: ProjectCall) -> Nothing:
    """List the project's exports. There are none, as this server shares nothing between projects."""
    return []


@routes.project("exports/create", ADMINS)
def create_export(call: ProjectCall, body: CreateExportBody) -> NoReturn:
    """Always refused: this server shares nothing between projects."""
    raise Refused(
        f"Export '{body.name}' cannot be created: this server does not share fleets or gateways between "
        f"projects. Add those who need them to project '{call.project}'."
    )


@routes.project("exports/update", ADMINS)
def update_export(call: ProjectCall, body: UpdateExportBody) -> NoReturn:
    """Always refused: no export exists."""
    raise _missing(f"Export '{body.name}'")


@routes.project("exports/delete", ADMINS)
def delete_export(call: ProjectCall, body: ExportBody) -> NoReturn:
    """Always refused: no export exists."""
    raise _missing(f"Export '{body.name}'")


@routes.project("imports/list", READERS)
def list_imports(call: ProjectCall) -> Nothing:
    """List the project's imports. There are none, as this server shares nothing between projects."""
    return []


@routes.project("imports/delete", ADMINS)
def delete_import(call: ProjectCall, body: DeleteImportBody) -> NoReturn:
    """Always refused: no import exists."""
    raise _missing(f"Import '{body.export_project_name}/{body.export_name}'")


def _missing(subject: str) -> NotFound:
    return NotFound(
        f"{subject} does not exist: this server does not share fleets or gateways between projects."
    )
