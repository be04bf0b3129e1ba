"""A project's own allowance is for global admins to set, and its users' for the project's admins."""

import json
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from dstackd.core.access import Access
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.errors import Forbidden, NotFound, Refused
from dstackd.core.models import Allowance, Project, ProjectRole, User
from dstackd.core.nudges import Task
from dstackd.core.text import quoted
from dstackd.usage.allowances.terms import FOR_PROJECT_ADMINS, OF_PROJECTS_ONLY, AllowanceTerms
from dstackd.usage.ledger import hold_mark
from dstackd.usage.spending import count_spending
from fleets.cloud.budgets import wake_withheld_fleets


def set_allowance(access: Access, user: User | None, terms: AllowanceTerms) -> Allowance:
    """Create it if there is none, and change the terms that are given. Without a user, the project's own."""
    wanted = terms.model_dump(mode="json", include=terms.model_fields_set & set(AllowanceTerms.model_fields))
    _authorize(access, user, wanted)
    with atomic_changes(access.user) as changes:
        lock_project(access.project)
        recorded_until = hold_mark()
        allowance = _find(access.project, user) or _new(access.project, user)
        before = terms_of(allowance)
        changed = {name: value for name, value in wanted.items() if value != before[name]}
        if allowance.id is None or changed:
            steps = ", ".join(f"{name} {_shown(before[name])} -> {_shown(changed[name])}" for name in changed)
            verb = "created" if allowance.id is None else "changed"
            _announce(changes, allowance, f"{verb}: {steps}" if steps else verb)
            _store(allowance, changed)
        if "monthly_budget" in changed and recorded_until is not None:
            count_spending([allowance], until=recorded_until)
        return allowance


def delete_allowance(access: Access, user: User | None) -> None:
    """The project's own takes its `queue_duration` with it."""
    access.require(ProjectRole.ADMIN)
    if user is None and not access.user.is_global_admin:
        raise Forbidden(f"Only global admins can delete the allowance of project '{access.project}'.")
    with atomic_changes(access.user) as changes:
        lock_project(access.project)
        if (allowance := _find(access.project, user)) is None:
            whose = f"User '{user}' has no allowance in" if user else "There is no allowance for"
            raise NotFound(f"{whose} project '{access.project}'.")
        _announce(changes, allowance, "deleted")
        allowance.delete()
        if user is None:
            _set_queue_duration(allowance.project, None)


def terms_of(allowance: Allowance) -> dict[str, Any]:
    """In wire form."""
    terms = {
        name: getattr(allowance, name) for name in AllowanceTerms.model_fields if name != "queue_duration"
    }
    wait = None if allowance.user_id else allowance.project.queue_duration
    return terms | {"queue_duration": int(wait.total_seconds()) if wait else None}


def settable_terms(actor: User, *, of_user: bool) -> list[str]:
    """By one who is an admin of the project."""
    if of_user:
        return [name for name in AllowanceTerms.model_fields if name not in OF_PROJECTS_ONLY]
    return list(AllowanceTerms.model_fields if actor.is_global_admin else FOR_PROJECT_ADMINS)


def _authorize(access: Access, user: User | None, names: Collection[str]) -> None:
    access.require(ProjectRole.ADMIN)
    settable = settable_terms(access.user, of_user=user is not None)
    if others := quoted(name for name in names if name not in settable):
        if user is not None:
            raise Refused(f"{others} can be set only for a whole project, not for user '{user}'.")
        raise Forbidden(
            f"Only global admins can set {others} for project '{access.project}'. "
            f"Its admins can set {quoted(settable)}, and its users' allowances."
        )


def _find(project: Project, user: User | None) -> Allowance | None:
    rows = Allowance.objects.filter(project=project, user=user).select_related("project", "user")
    return rows.select_for_update(of=["self"]).first()


def _new(project: Project, user: User | None) -> Allowance:
    if user is not None and not (user.is_global_admin or project.members.filter(user=user).exists()):
        raise Refused(f"User '{user}' is not a member of project '{project}'. Add them first.")
    return Allowance(project=project, user=user)


def _store(allowance: Allowance, changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        if name == "queue_duration":
            _set_queue_duration(allowance.project, value)
        else:
            setattr(allowance, name, value)
    allowance.save()


def _set_queue_duration(project: Project, seconds: int | None) -> None:
    project.queue_duration = timedelta(seconds=seconds) if seconds else None
    project.save(update_fields=["queue_duration"])


def _announce(changes: Changes, allowance: Allowance, what: str) -> None:
    changes.record(f"Allowance of {allowance} {what}", *allowance.subjects)
    changes.nudge(Task.PROCESS_DOMAIN, allowance.project_id)
    if allowance.user_id is None:
        wake_withheld_fleets(changes, allowance.project_id)


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return "none" if value in (None, {}) else json.dumps(value).replace('"', "")
