"""Sharing fleets, and ending that. No change here touches a job: one that has its blocks keeps them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dstackd.core.access import projects_of
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.errors import AlreadyExists, Forbidden, NotFound, Refused
from dstackd.core.models import Project, ProjectRole, User
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.nudges import Task
from dstackd.core.text import quoted
from fleets.lookups import find_named
from fleets.models import Export, Fleet, FleetKind
from fleets.sharing import imports_of
from fleets.statuses import FleetStatus


@dataclass(frozen=True)
class ExportEdit:
    """By name."""

    add_fleets: Collection[str] = ()
    remove_fleets: Collection[str] = ()
    add_importers: Collection[str] = ()
    remove_importers: Collection[str] = ()
    set_global: bool = False
    unset_global: bool = False

    def describe(self) -> str:
        steps = {
            f"added fleets {quoted(self.add_fleets)}": self.add_fleets,
            f"removed fleets {quoted(self.remove_fleets)}": self.remove_fleets,
            f"added importers {quoted(self.add_importers)}": self.add_importers,
            f"removed importers {quoted(self.remove_importers)}": self.remove_importers,
            "made global": self.set_global,
            "no longer global": self.unset_global,
        }
        return "; ".join(words for words, is_taken in steps.items() if is_taken)


def create_export(
    project: Project,
    name: str,
    *,
    fleets: Collection[str],
    importers: Collection[str],
    is_global: bool = False,
    actor: User,
) -> Export:
    RESOURCE_NAME.check("fleet export", name)
    edit = ExportEdit(add_fleets=fleets, add_importers=importers, set_global=is_global)
    with atomic_changes(actor) as changes:
        lock_project(project)
        export, is_new = Export.objects.get_or_create(project=project, name=name)
        if not is_new:
            raise AlreadyExists(f"Export '{name}' already exists in project '{project}'.")
        changes.record(f"Export '{name}' created: {edit.describe() or 'empty'}", project)
        with _telling_importers(changes, export):
            _apply(export, edit, actor)
        return Export.objects.with_members().get(id=export.id)


def update_export(project: Project, name: str, edit: ExportEdit, *, actor: User) -> Export:
    with atomic_changes(actor) as changes:
        export = _lock_export(project, name)
        if not edit.describe():
            raise Refused(f"Nothing would change in export '{name}'. Add or remove a fleet or an importer.")
        changes.record(f"Export '{name}' updated: {edit.describe()}", project)
        with _telling_importers(changes, export):
            _apply(export, edit, actor)
        return Export.objects.with_members().get(id=export.id)


def delete_export(project: Project, name: str, *, actor: User) -> None:
    with atomic_changes(actor) as changes:
        export = _lock_export(project, name)
        changes.record(f"Export '{name}' deleted", project)
        with _telling_importers(changes, export):
            project.exports.filter(id=export.id).delete()


def delete_import(project: Project, exporter_name: str, export_name: str, *, actor: User) -> None:
    """The answer for an export that the project does not import tells nothing about it."""
    imported = imports_of([project.id]).filter(project__name=exporter_name, name=export_name)
    with atomic_changes(actor) as changes:
        if seen := imported.first():
            lock_project(seen.project)
        if seen is None or (export := imported.filter(id=seen.id).first()) is None:
            raise NotFound(f"Import '{exporter_name}/{export_name}' does not exist in project '{project}'.")
        if export.is_global:
            raise Refused(f"Export '{export.full_name}' is global, so every project imports it.")
        changes.record(f"Export '{export}' updated: importer '{project}' left", export.project)
        with _telling_importers(changes, export):
            export.importers.remove(project)


def _lock_export(project: Project, name: str) -> Export:
    lock_project(project)
    if export := project.exports.filter(name=name).first():
        return export
    raise NotFound(f"Export '{name}' does not exist in project '{project}'.")


def _apply(export: Export, edit: ExportEdit, actor: User) -> None:
    _check_consistent(export, edit)
    fleets = {fleet.name: fleet for fleet in export.fleets.filter(status=FleetStatus.ACTIVE)}
    importers = {project.name: project for project in export.importers.existing()}
    _check_names(export, "fleet", fleets, added=edit.add_fleets, removed=edit.remove_fleets)
    _check_names(export, "importer", importers, added=edit.add_importers, removed=edit.remove_importers)
    export.fleets.add(*_exportable(export.project, edit.add_fleets))
    export.fleets.remove(*(fleets[name] for name in edit.remove_fleets))
    export.importers.add(*_eligible(export.project, edit.add_importers, actor))
    export.importers.remove(*(importers[name] for name in edit.remove_importers))
    if edit.set_global and not actor.is_global_admin:
        raise Forbidden("Making an export global takes the global role 'admin'.")
    if edit.set_global or edit.unset_global:
        # As in dstack, those who had it while it was global keep it.
        export.importers.set(() if edit.set_global else _everybody_but(export.project))
        export.is_global = edit.set_global
        export.save(update_fields=["is_global"])


def _check_consistent(export: Export, edit: ExportEdit) -> None:
    if edit.set_global and edit.unset_global:
        raise Refused(f"Export '{export}' cannot become global and stop being so at once.")
    if edit.set_global if export.is_global else edit.unset_global:
        raise Refused(f"Export '{export}' is {'global already' if export.is_global else 'not global'}.")
    if (export.is_global or edit.set_global) and (edit.add_importers or edit.remove_importers):
        raise Refused(
            f"Every project imports a global export, so '{export}' cannot be global and name importers. "
            "Change one, then the other."
        )


def _check_names(
    export: Export, kind: str, present: Iterable[str], *, added: Collection[str], removed: Collection[str]
) -> None:
    if both := set(added).intersection(removed):
        raise Refused(f"The {kind} {quoted(sorted(both))} cannot be both added and removed.")
    if there := set(added).intersection(present):
        raise Refused(f"Export '{export}' has the {kind} {quoted(sorted(there))} already.")
    if missing := set(removed).difference(present):
        raise Refused(f"Export '{export}' has no {kind} {quoted(sorted(missing))}.")


def _exportable(project: Project, names: Collection[str]) -> list[Fleet]:
    fleets = find_named(project.fleets.listed().filter(status=FleetStatus.ACTIVE), project, names)
    for fleet in fleets:
        if fleet.kind != FleetKind.SSH:
            raise Refused(f"Fleet '{fleet}' is a {fleet.kind} fleet. Only SSH fleets can be exported.")
    return fleets


def _eligible(exporter: Project, names: Collection[str], actor: User) -> list[Project]:
    """An importer's jobs take their secrets to the exporter's hosts, so it takes an admin of both."""
    if exporter.name in names:
        raise Refused(f"Project '{exporter}' cannot import from itself.")
    projects = list(projects_of(actor, ProjectRole.ADMIN).filter(name__in=names))
    if missing := set(names) - {project.name for project in projects}:
        raise Refused(
            f"Project {quoted(sorted(missing))} does not exist, or you are not its admin. "
            "Adding an importer takes the role 'admin' in both projects."
        )
    return projects


@contextmanager
def _telling_importers(changes: Changes, export: Export) -> Iterator[None]:
    """Each gets an event of its own, so that none learns of the others."""
    before = _fleet_names_by_importer(export)
    yield
    after = _fleet_names_by_importer(export)
    for project in before | after:
        if project not in after:
            changes.record(f"Import '{export.full_name}' deleted", project)
        elif after[project] != before.get(project):
            verb = "updated" if project in before else "created"
            changes.record(f"Import '{export.full_name}' {verb}: fleets {after[project]}", project)
    changes.nudge(Task.PROCESS_DOMAIN, export.project_id)


def _fleet_names_by_importer(export: Export) -> dict[Project, str]:
    if (stored := Export.objects.with_members().filter(id=export.id).first()) is None:
        return {}
    importers = _everybody_but(stored.project) if stored.is_global else stored.importers.all()
    return dict.fromkeys(importers, quoted(fleet.name for fleet in stored.fleets.all()) or "none")


def _everybody_but(project: Project) -> list[Project]:
    return list(Project.objects.existing().exclude(id=project.id))
