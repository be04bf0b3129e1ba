"""Saving and deleting backends. Saving calls the provider, so it must not run inside a transaction."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any
from uuid import uuid4

from django.dispatch import Signal
from django.utils import timezone

from backends.calls import backend_of
from backends.capabilities import Searches
from backends.catalogue_copies import hasten_check
from backends.configs import dump_config, parse_config, type_of
from backends.deadlines import Deadline, start_calling
from backends.errors import BackendError, NotAllowed
from backends.models import Account, Stock
from backends.protocol import Backend, BackendConfig, Json
from backends.stock import load_stalls
from backends.surveys import store_survey, take_survey
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.errors import AlreadyExists, NotFound, Refused
from dstackd.core.models import Project, User
from dstackd.core.nudges import Task
from dstackd.core.text import storable

CHECK_TIME_LIMIT = timedelta(seconds=60)
FIRST_SURVEY_TIME_LIMIT = timedelta(seconds=20)

# Sent before a backend loses sight of anything, with `account`, whose row is locked, and `kept_regions`,
# which is None when nothing is kept. Higher apps raise `Refused` if they have something outside of those.
withdrawing = Signal()


class InvalidCredentials(Refused):
    code = "invalid_credentials"


def find_account(project: Project, kind: str) -> Account | None:
    return Account.objects.existing().filter(project=project, name=storable(kind)).first()


def get_account(project: Project, kind: str) -> Account:
    account = find_account(project, kind)
    if account is None:
        raise NotFound(f"Backend '{storable(kind[:40])}' does not exist in project '{project}'.")
    return account


def create_backend(project: Project, entry: Json, *, actor: User) -> Account:
    if find_account(project, kind := type_of(entry)):
        raise _already_exists(project, kind)
    return save_backend(project, parse_config(entry), None, actor=actor)


def update_backend(project: Project, entry: Json, *, actor: User) -> Account:
    """The entry replaces the whole configuration, apart from secrets that it leaves out."""
    stored = get_account(project, type_of(entry))
    return save_backend(project, parse_config(entry, stored=stored), stored, actor=actor)


def save_backend(
    project: Project, config: BackendConfig, stored: Account | None, *, actor: User | None
) -> Account:
    """Check it with the provider, and store it together with its first offers, in place of `stored`."""
    if config.uses_server_identity and actor is not None and not actor.is_global_admin:
        raise Refused(  # The client would not show the text of a `Forbidden`.
            f"Only a global admin may have the backend '{config.type}' sign in as the server's own machine, "
            "or with its programs or files. Give credentials of the project's own."
        )
    now = timezone.now()
    account = Account(
        id=stored.id if stored else uuid4(),
        name=config.type.value,
        project=project,
        encrypted_config=encrypt(dump_config(config)),
        created_at=stored.created_at if stored else now,
    )
    account.provider_id = _check(account)
    backend = backend_of(account)
    is_new = stored is None or stored.provider_id != account.provider_id
    outcome = take_survey(account, FIRST_SURVEY_TIME_LIMIT, now=now, is_new=is_new)
    with atomic_changes(actor) as changes:
        lock_project(project)
        if stored is not None:
            _replace(stored, account, config.regions)
        elif find_account(project, account.name):
            raise _already_exists(project, account.name)
        else:
            account.save(force_insert=True)
        changes.record("Backend updated" if stored else "Backend created", account)
        _note_liveness(account, backend)
        store_survey(changes, account, outcome, now=now)
        changes.nudge(Task.REFRESH_BACKEND, account.id)  # Has a worker load the SDK before a launch needs it.
    load_stalls(project.id)  # Builds the shelf, so that no plan waits for that.
    return account


def delete_backends(project: Project, kinds: Collection[str], *, actor: User) -> None:
    """Delete all of them or none."""
    with atomic_changes(actor) as changes:
        for kind in sorted(set(kinds)):
            _delete(changes, get_account(project, kind))


def delete_backends_of_project(project: Project, **_: Any) -> None:
    with atomic_changes() as changes:
        for account in Account.objects.existing().filter(project=project).order_by("name"):
            _delete(changes, account)


def request_survey(account: Account) -> None:
    """Have the catalogue and the provider asked now, in the background."""
    now = timezone.now()
    with atomic_changes() as changes:
        hasten_check(account.name, now=now)
        Stock.objects.filter(account=account).update(due_at=now)
        changes.nudge(Task.REFRESH_BACKEND, account.id)


def _check(account: Account) -> str:
    try:
        return Deadline(CHECK_TIME_LIMIT).wait_for(start_calling(account, lambda backend: backend.check()))
    except NotAllowed as error:
        raise InvalidCredentials(f"The credentials of backend '{account}' were refused. {error}") from None
    except BackendError as error:
        raise Refused(f"The backend '{account}' was not saved. {error}") from None


def _note_liveness(account: Account, backend: Backend[Any] | None) -> None:
    """So that a plan learns whom to ask without a query or an SDK. None: it is being deleted."""
    projects = Project.objects.filter(id=account.project_id)
    names = set(projects.select_for_update(no_key=True).values_list("live_backends", flat=True).get())
    is_live = backend is not None and backend.HAS_LIVE_OFFERS
    projects.update(live_backends=sorted(names | {account.name} if is_live else names - {account.name}))
    if is_live:
        fields = {"takes_searches": isinstance(backend, Searches), "questions": {}}
        Stock.objects.update_or_create(account_id=account.id, defaults=fields)


def _replace(stored: Account, account: Account, regions: Collection[str] | None) -> None:
    current = _lock(stored)
    if current.encrypted_config != stored.encrypted_config:
        raise Refused(f"The backend '{stored}' was changed meanwhile. Look at it, and save it again.")
    before = current.config.get("regions")
    if current.provider_id != account.provider_id:
        _withdraw(current, None, f"move from account {current.provider_id} to {account.provider_id}")
        Stock.objects.filter(account=current).update(inquiries={}, surveyed_at=None)
    elif regions is not None and (before is None or not set(before) <= set(regions)):
        _withdraw(current, frozenset(regions), "lose a region")
    Account.objects.filter(id=account.id).update(
        encrypted_config=account.encrypted_config, provider_id=account.provider_id
    )


def _delete(changes: Changes, account: Account) -> None:
    _note_liveness(account, None)  # First, as a save too locks the project before the account.
    account = _lock(account)
    _withdraw(account, None, "be deleted")
    Account.objects.filter(id=account.id).update(deleted_at=timezone.now(), encrypted_config=encrypt("{}"))
    Stock.objects.filter(account=account).delete()
    changes.record("Backend deleted", account)
    changes.nudge(Task.PROCESS_DOMAIN, account.project_id)


def _lock(account: Account) -> Account:
    current = Account.objects.existing().filter(id=account.id).select_for_update().first()
    if current is None:
        raise NotFound(f"Backend '{account}' has just been deleted.")
    return current


def _withdraw(account: Account, kept_regions: frozenset[str] | None, change: str) -> None:
    try:
        withdrawing.send(Account, account=account, kept_regions=kept_regions)
    except Refused as refusal:
        raise Refused(f"The backend '{account}' cannot {change}. {refusal}") from None


def _already_exists(project: Project, kind: str) -> AlreadyExists:
    return AlreadyExists(f"Backend '{kind}' already exists in project '{project}'. Update it instead.")
