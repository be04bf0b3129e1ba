"""`backend apply` and `backend check`. Both work beside a running server, and return the exit status."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from django.conf import settings
from django.db import connection

from backends.calls import backend_of
from backends.catalogue import WAY_OUT, BrokenCatalogue, PriceList
from backends.catalogue_sources import fetch_edition
from backends.errors import BackendError
from backends.models import Account
from backends.offers import Availability
from backends.protocol import Backend, Finding, Json
from backends.registry import backend_class
from dstackd.command import first_run, storage
from dstackd.command.findings import print_finding
from dstackd.command.server_config import ServerConfig, apply_server_config, read_server_config
from dstackd.core.errors import CannotStart, Refused

# By the names of its project and its type: what makes a backend.
Candidates = dict[tuple[str, str], Callable[[], Backend[Any]]]


def apply(path: Path) -> int:
    config = read_server_config(path)
    if settings.EMBEDDED:
        # If that fails, a server has set the folder up, or the next step says what is wrong.
        with suppress(CannotStart):
            storage.claim_data_dir()
    with storage.migrated_database():
        first_run.ensure_installation()
        admin = first_run.ensure_admin()
    with storage.explained_failures():
        return 0 if apply_server_config(config, admin) else 1


def check(path: Path | None, project: str | None, kind: str | None) -> int:
    """Try the backends of a file, or else the stored ones. It stores nothing."""
    candidates = _in_file(read_server_config(path)) if path else _stored()
    chosen = [key for key in candidates if project in (None, key[0]) and (kind or key[1]).lower() == key[1]]
    if not chosen:
        known = ", ".join(f"{name} in {owner}" for owner, name in candidates)
        where = path or "The server"
        raise Refused(
            f"{where} has no such backend. It has: {known}." if known else f"{where} has no backend."
        )
    has_failed = False
    for owner, name in chosen:
        print(f"Backend {name} of project {owner}", flush=True)
        for finding in _examine(candidates[owner, name]):
            print_finding(finding.subject, finding.message, is_ok=finding.is_ok)
            has_failed |= not finding.is_ok
    return 1 if has_failed else 0


def _in_file(file: ServerConfig) -> Candidates:
    def make(entry: Json) -> Backend[Any]:
        config = file.backend_config(entry)
        return backend_class(config.type)(config, uuid4())  # It tags nothing, so it needs no server's id.

    return {
        (project, kind): partial(make, entry)
        for project, entries in file.projects.items()
        for kind, entry in entries.items()
    }


def _stored() -> Candidates:
    with storage.explained_failures():
        if settings.EMBEDDED and not Path(connection.settings_dict["NAME"]).exists():
            raise CannotStart(
                f"No server has used the data folder {settings.DATA_DIR}. "
                "Name another with --data-dir, or a file of backends with --config."
            )
        first_run.ensure_installation()
        accounts = Account.objects.existing().select_related("project").order_by("project__name", "name")
        return {(it.project.name, it.name): partial(backend_of, it) for it in accounts}


def _examine(make: Callable[[], Backend[Any]]) -> Iterator[Finding]:
    try:
        backend = make()
    except (Refused, BackendError) as error:
        yield Finding("configuration", False, str(error))
        return
    yield from backend.diagnose()
    prices = PriceList()
    if backend.IN_CATALOGUE:
        try:
            edition = fetch_edition(settings.CATALOGUE_URL, backend.config.type)
            assert edition is not None  # No version is known.
            prices = edition.read()
        except BrokenCatalogue as error:
            yield Finding("catalogue", False, f"The price catalogue {error}. {WAY_OUT}")
            return
        skipped = f" Skipped: {prices.skipped}, the first at {prices.first_flaw}." if prices.skipped else ""
        yield Finding("catalogue", True, f"Rows: {len(prices)}.{skipped}")
    yield from _examine_offers(backend, prices)


def _examine_offers(backend: Backend[Any], prices: PriceList) -> Iterator[Finding]:
    try:
        survey = backend.survey(prices)
    except BackendError as error:
        yield Finding("offers", False, str(error))
        return
    for region, why in sorted(survey.unseen.items()):
        yield Finding(f"offers in {region}", False, why)
    available = sum(listing.availability is Availability.AVAILABLE for listing in survey.listings)
    advice = "" if available else " Check `regions`, the catalogue and the account's quotas."
    yield Finding("offers", bool(available), f"Available: {available} of {len(survey.listings)}.{advice}")
