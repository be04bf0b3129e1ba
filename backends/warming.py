"""Loading the SDKs of configured backends ahead of time, so that a worker's first launch does not wait."""

import logging
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from uuid import UUID
from weakref import WeakSet

from cryptography.fernet import InvalidToken
from django.db.models import QuerySet

from backends.calls import backend_of
from backends.errors import BackendError
from backends.models import Account
from backends.protocol import Backend
from backends.side_by_side import start
from dstackd.core.prepared import prepared

logger = logging.getLogger(__name__)

_warmed: WeakSet[Backend[Any]] = WeakSet()


@prepared
def configured_account_ids() -> QuerySet[Account, UUID]:
    return Account.objects.existing().values_list("id", flat=True)


def warm_up_backends(**filters: object) -> Future[None] | None:
    """One query, then the slow part in a thread of its own. None: no backend was new to this process."""
    cold = []
    for account in Account.objects.existing().filter(**filters):
        with suppress(BackendError, InvalidToken):  # Its survey says why.
            if (backend := backend_of(account)) not in _warmed:
                _warmed.add(backend)
                cold.append(backend)
    return start(lambda: _warm_up(cold)) if cold else None


def _warm_up(backends: list[Backend[Any]]) -> None:
    for backend in backends:
        try:
            backend.warm_up()
        except BackendError:  # Its next call meets the same, and reports it.
            continue
        except Exception:
            logger.exception("A backend of the type %s crashed while warming up", backend.config.type)
