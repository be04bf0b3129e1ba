"""The way from a stored account to its provider."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import Error as DatabaseError
from pydantic import ValidationError

from backends.errors import BackendError, Fatal, OutOfTurn, Unsure
from backends.models import Account
from backends.protocol import Backend
from backends.registry import BackendNotAvailable, backend_class
from dstackd.core.connections import without_connection
from dstackd.core.encryption import decrypt
from dstackd.core.models import Installation

logger = logging.getLogger(__name__)

_guard = threading.Lock()
_callers: Counter[UUID] = Counter()


def server_id() -> UUID:
    return Installation.objects.values_list("id", flat=True).get()


def backend_of(account: Account) -> Backend[Any]:
    """For the methods that call nobody. Raises `Fatal` if the backend's package is gone or has changed."""
    return _backend(account.id, account.name, account.encrypted_config)


def forget_backends() -> None:
    """And with them their open connections to providers."""
    _backend.cache_clear()


@contextmanager
def calling(account: Account) -> Iterator[Backend[Any]]:
    """Put calls to the provider, and nothing else, in this block. It fails only with a `BackendError`."""
    backend = backend_of(account)
    with without_connection(), _one_of_few_callers(account):
        try:
            yield backend
        except (BackendError, DatabaseError):
            raise
        except Exception as error:
            logger.exception("Backend %s (%s) crashed", account.name, account.id)
            raise Unsure(
                f"The backend crashed with {type(error).__name__}. The server's log says more."
            ) from error


@contextmanager
def _one_of_few_callers(account: Account) -> Iterator[None]:
    """A provider that hangs must leave threads for the others."""
    with _guard:
        if _callers[account.id] >= settings.SLOW_THREADS // 2:
            raise OutOfTurn(f"Too many calls to {account} are under way.", retry_after=timedelta(seconds=0.5))
        _callers[account.id] += 1
    try:
        yield
    finally:
        with _guard:
            _callers[account.id] -= 1


@lru_cache(maxsize=256)
def _backend(_account_id: UUID, kind: str, encrypted_config: str) -> Backend[Any]:
    try:
        loaded = backend_class(kind)
        return loaded(loaded.CONFIG.model_validate_json(decrypt(encrypted_config)), server_id())
    except BackendNotAvailable as error:
        raise Fatal(str(error)) from None
    except ValidationError:
        raise Fatal(
            f"The backend '{kind}' no longer accepts its stored configuration. Save it again."
        ) from None
