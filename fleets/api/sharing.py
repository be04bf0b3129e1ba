"""Exports and imports: fleets that one project shares with others."""

from typing import Annotated
from uuid import UUID, uuid5

from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.routes import ADMINS, READERS, ProjectCall, Routes
from dstackd.core.api.wire import Body, Json, Names
from dstackd.core.errors import Refused
from dstackd.core.text import quoted
from fleets import exports
from fleets.models import Export
from fleets.sharing import imports_of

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


class ExportedFleetReply(TypedDict):
    id: UUID
    name: str


class ImporterReply(TypedDict):
    project_name: str


class ExportContents(TypedDict):
    id: UUID
    name: str
    exported_fleets: list[ExportedFleetReply]
    exported_gateways: Annotated[list[Json], Field(max_length=0)]


class ExportReply(ExportContents):
    is_global: bool
    imports: list[ImporterReply]
    """Empty for a global export, which every project imports."""


class ImportedExportReply(ExportContents):
    project_name: str


class ImportReply(TypedDict):
    id: UUID
    export: ImportedExportReply


@routes.project("exports/list", READERS)
def list_exports(call: ProjectCall) -> list[ExportReply]:
    """List the project's exports, the latest first."""
    return [_present_export(export) for export in call.project.exports.with_members().order_by("-created_at")]


@routes.project("exports/create", ADMINS)
def create_export(call: ProjectCall, body: CreateExportBody) -> ExportReply:
    """Share SSH fleets with other projects of which the caller is an admin. A global admin may, with all."""
    _refuse_gateways(body.exported_gateways)
    export = exports.create_export(
        call.project,
        body.name,
        fleets=body.exported_fleets,
        importers=body.importer_projects,
        is_global=body.is_global,
        actor=call.user,
    )
    return _present_export(export)


@routes.project("exports/update", ADMINS)
def update_export(call: ProjectCall, body: UpdateExportBody) -> ExportReply:
    """Add or remove fleets and importers. Jobs that have been placed run on."""
    _refuse_gateways([*body.add_exported_gateways, *body.remove_exported_gateways])
    edit = exports.ExportEdit(
        add_fleets=body.add_exported_fleets,
        remove_fleets=body.remove_exported_fleets,
        add_importers=body.add_importer_projects,
        remove_importers=body.remove_importer_projects,
        set_global=body.set_global,
        unset_global=body.unset_global,
    )
    return _present_export(exports.update_export(call.project, body.name, edit, actor=call.user))


@routes.project("exports/delete", ADMINS)
def delete_export(call: ProjectCall, body: ExportBody) -> None:
    """Delete an export. Jobs that have been placed run on."""
    exports.delete_export(call.project, body.name, actor=call.user)


@routes.project("imports/list", READERS)
def list_imports(call: ProjectCall) -> list[ImportReply]:
    """List the exports that the project imports, the latest first."""
    return [
        {
            "id": uuid5(export.id, call.project.id.hex),
            "export": {**_present_contents(export), "project_name": export.project.name},
        }
        for export in imports_of([call.project.id]).with_members().order_by("-created_at")
    ]


@routes.project("imports/delete", ADMINS)
def delete_import(call: ProjectCall, body: DeleteImportBody) -> None:
    """Stop importing an export that is not global. Jobs that have been placed run on."""
    exports.delete_import(call.project, body.export_project_name, body.export_name, actor=call.user)


def _refuse_gateways(names: list[str]) -> None:
    if names:
        raise Refused(f"Gateway {quoted(names)} cannot be in an export. Only SSH fleets can be exported.")


def _present_export(export: Export) -> ExportReply:
    importers: list[ImporterReply] = [{"project_name": project.name} for project in export.importers.all()]
    return {**_present_contents(export), "is_global": export.is_global, "imports": importers}


def _present_contents(export: Export) -> ExportContents:
    fleets: list[ExportedFleetReply] = [{"id": fleet.id, "name": fleet.name} for fleet in export.fleets.all()]
    return {"id": export.id, "name": export.name, "exported_fleets": fleets, "exported_gateways": []}
