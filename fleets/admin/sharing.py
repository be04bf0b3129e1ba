"""Exports for the project that shares, and the fleets in them for the projects that import."""

from collections.abc import Collection
from functools import partial
from typing import Any, cast

from django import forms
from django.contrib import admin
from django.db import transaction
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, QueryDict

from dstackd.core.access import projects_of
from dstackd.core.admin.base import MAX_TABLE_ROWS, ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.cells import badge
from dstackd.core.admin.pages import ProjectForm, actor_of, has_role
from dstackd.core.admin.sections import Section, Table
from dstackd.core.models import Project, ProjectRole
from dstackd.core.text import quoted
from fleets.admin.hardware import describe_hardware, hourly
from fleets.admin.host_map import MAX_HOSTS
from fleets.admin.host_summary import load_hosts, state_of
from fleets.capacity import taken_blocks
from fleets.exports import ExportEdit, create_export, delete_export, delete_import, update_export
from fleets.models import BlockClaim, Export, ImportedFleet, Instance
from fleets.sharing import imported_fleet_ids, imports_of

_RUN_ON = "Jobs that have been placed run on."


class _Names(forms.CharField):
    def __init__(self, help_text: str) -> None:
        super().__init__(required=False, help_text=f"{help_text}, with spaces between their names.")

    def clean(self, value: Any) -> list[str]:
        return list(dict.fromkeys(super().clean(value).replace(",", " ").split()))


class ExportForm(forms.Form):
    fleets = _Names("SSH fleets of the project")
    importers = _Names("Other projects of which you are an admin")
    is_global = forms.BooleanField(
        label="Global",
        required=False,
        help_text="For global admins: every project imports it. Once unticked, those stay importers.",
    )


class NewExportForm(ProjectForm, ExportForm):
    name = forms.CharField()

    field_order = ["project", "name"]


class LeavingForm(forms.Form):
    def __init__(self, imports: Collection[tuple[Project, Export]], data: QueryDict | None) -> None:
        super().__init__(data)
        self.imports = {f"{export.full_name} in {project}": (project, export) for project, export in imports}
        self.fields["chosen"] = forms.ChoiceField(
            label="Import",
            choices=[(name, name) for name in self.imports],
            help_text=f"The project loses all the fleets of that export. {_RUN_ON}",
        )


@admin.register(Export)
class ExportAdmin(ReadOnlyAdmin[Export]):
    action_role = ProjectRole.ADMIN
    list_display = ("name", "project", "fleet_names", "importer_names", "created_at")
    list_filter = (("project", ProjectFilter),)
    search_fields = ("name", "project__name")
    ordering = ("project__name", "name")
    actions = ("edit", "delete")
    fields = (*list_display, "id")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Export]:
        return cast(QuerySet[Export], cast(Any, super().get_queryset(request)).existing().with_members())

    def sections(self, request: HttpRequest, row: Export) -> list[Section]:
        return []  # Its events are its project's.

    @admin.display(description="fleets")
    def fleet_names(self, export: Export) -> str:
        return ", ".join(map(str, export.fleets.all())) or "-"

    @admin.display(description="importers")
    def importer_names(self, export: Export) -> str:
        return "every project" if export.is_global else ", ".join(map(str, export.importers.all())) or "-"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return has_role(request, ProjectRole.ADMIN)

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        def add(form: NewExportForm) -> Export:
            return create_export(**form.cleaned_data, actor=actor_of(request))

        return self.add_by(request, NewExportForm(request, ProjectRole.ADMIN), add)

    @admin.action(description="Edit")
    def edit(self, request: HttpRequest, selected: QuerySet[Export]) -> HttpResponse | None:
        export = self.only_one(selected)
        fleets, importers = ([row.name for row in it.all()] for it in (export.fleets, export.importers))

        def save(form: ExportForm) -> str:
            wanted = form.cleaned_data
            edit = ExportEdit(
                add_fleets=_without(wanted["fleets"], fleets),
                remove_fleets=_without(fleets, wanted["fleets"]),
                add_importers=_without(wanted["importers"], importers),
                remove_importers=() if wanted["is_global"] else _without(importers, wanted["importers"]),
                set_global=wanted["is_global"] and not export.is_global,
                unset_global=export.is_global and not wanted["is_global"],
            )
            update_export(export.project, export.name, edit, actor=actor_of(request))
            return f"Changed '{export}': {edit.describe()}."

        shown = {"fleets": " ".join(fleets), "importers": " ".join(importers), "is_global": export.is_global}
        return self.ask_for(request, selected, partial(ExportForm, initial=shown), save)

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Export]) -> HttpResponse | None:
        if question := self.ask_first(request, selected, f"Their importers lose the fleets. {_RUN_ON}"):
            return question
        with transaction.atomic():
            for export in selected:
                delete_export(export.project, export.name, actor=actor_of(request))
        self.message_user(request, f"Deleted {quoted(map(str, selected))}.")
        return None


@admin.register(ImportedFleet)
class ImportedFleetAdmin(ReadOnlyAdmin[ImportedFleet]):
    """A role is that in a project which imports the fleet. The page tells nothing of keys, `env` or runs."""

    action_role = ProjectRole.ADMIN
    list_display = ("full_name", "is_cluster")
    list_select_related = ("project",)
    search_fields = ("name", "project__name")
    ordering = ("project__name", "name")
    actions = ("stop_importing",)
    fields = (*list_display, "id")
    big_columns = ("spec",)

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        return Q(id__in=imported_fleet_ids(projects_of(actor_of(request), role or ProjectRole.ADMIN)))

    def sections(self, request: HttpRequest, row: ImportedFleet) -> list[Section]:
        hosts = load_hosts(Instance.objects.existing().filter(fleet=row), MAX_HOSTS)
        taken = taken_blocks(BlockClaim.objects.filter(instance__fleet=row))
        rows = [
            (
                host.name,
                badge(*state_of(host)),
                f"{len(taken[host.id])}/{host.total_blocks}" if host.total_blocks else "-",
                describe_hardware(offer.hardware) if (offer := host.offer) else "-",
                hourly(offer.price) if offer else "-",
            )
            for host in hosts
        ]
        imports = _imports_with(request, row, ProjectRole.VIEWER)[:MAX_TABLE_ROWS]
        return [
            Table("Hosts", ("name", "status", "busy blocks", "hardware", "price an hour"), rows),
            Table("Imported by", ("project", "export"), [(project, it.full_name) for project, it in imports]),
        ]

    @admin.display(description="name", ordering="name")
    def full_name(self, fleet: ImportedFleet) -> str:
        return f"{fleet.project}/{fleet}"

    @admin.action(description="Stop importing")
    def stop_importing(self, request: HttpRequest, selected: QuerySet[ImportedFleet]) -> HttpResponse | None:
        def leave(form: LeavingForm) -> str:
            project, export = form.imports[form.cleaned_data["chosen"]]
            delete_import(project, export.project.name, export.name, actor=actor_of(request))
            return f"Project '{project}' no longer imports '{export.full_name}'."

        imports = [each for fleet in selected for each in _imports_with(request, fleet, ProjectRole.ADMIN)]
        return self.ask_for(request, selected, partial(LeavingForm, imports), leave)


def _imports_with(
    request: HttpRequest, fleet: ImportedFleet, role: ProjectRole
) -> list[tuple[Project, Export]]:
    """Those of the projects in which the visitor has that role."""
    projects = projects_of(actor_of(request), role).exclude(id=fleet.project_id).order_by("name")
    return [
        (project, export)
        for export in imports_of(projects).filter(fleets=fleet).with_members().order_by("name")
        for project in projects
        if export.is_global or project in export.importers.all()
    ]


def _without(names: Collection[str], others: Collection[str]) -> list[str]:
    return [name for name in names if name not in others]
