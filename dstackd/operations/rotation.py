"""Changing the secret key. Each step is safe to break off, and the next try goes on from there."""

import hashlib
import os
import secrets
import socket
from collections.abc import Collection
from pathlib import Path

from django.conf import settings
from django.db import connection

from dstackd.core.encryption import existing_keys, key_file, key_id
from dstackd.core.errors import Refused
from dstackd.core.private_files import replacing
from dstackd.operations.ciphertexts import Census, encrypt_again, take_census

_PASSES = 5


def name_connections() -> None:
    """Have PostgreSQL show which key this process encrypts with. Call before the first connection."""
    os.environ["PGAPPNAME"] = key_source_name()


def other_connections() -> list[str]:
    """The names of the other dstackd processes' connections to this PostgreSQL database."""
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT application_name FROM pg_stat_activity WHERE datname = current_database() "
            "AND pid != pg_backend_pid() AND application_name LIKE 'dstackd %'"
        )
        return [name for (name,) in cursor.fetchall()]


def require_one_key_source(others: Collection[str]) -> None:
    """A process with another key would write values that are lost with that key, and may not read ours."""
    if set(others) - {key_source_name()}:
        if settings.SECRET_KEYS:
            way_out = "Restart every process with this DSTACKD_SECRET_KEY, the new key first."
        else:
            way_out = f"It does not read {key_file()}. Give every process the same DSTACKD_SECRET_KEY."
        raise Refused(f"A running dstackd process encrypts with another key. {way_out}")


def add_key_to_file() -> None:
    _write_keys(key_file(), secrets.token_hex(), *existing_keys())


def rotate() -> tuple[int, Census]:
    """Return how many values were encrypted again, and what is left."""
    keys, count = existing_keys(), 0
    for _ in range(_PASSES):  # The server may copy an old value to a place that a pass has been to.
        count += encrypt_again(keys)
        if not (census := take_census(keys)).old:
            return count, census
    raise Refused("Values with an old key keep coming. Restart every dstackd process, and try again.")


def retire_old_keys() -> list[Path]:
    """Only while no server runs, since it may be about to commit what it encrypted a while ago."""
    new, *old = existing_keys()
    paths = [Path(f"{key_file()}.{key_id(key)}.retired") for key in old]
    for path, key in zip(paths, old, strict=True):
        _write_keys(path, key)
    _write_keys(key_file(), new)
    return paths


def _write_keys(path: Path, *keys: str) -> None:
    # Under sudo, the server's own user must not lose its key.
    with replacing(path, owner=key_file().stat()) as draft:
        draft.write_text("".join(f"{key}\n" for key in keys), encoding="utf-8")


def key_source_name() -> str:
    """Two processes with the same name encrypt with the same key."""
    if settings.SECRET_KEYS:
        return f"dstackd key {key_id(settings.SECRET_KEYS[0])}"
    if settings.EMBEDDED:  # Its database is in the same folder, by whichever path or container it is reached.
        return "dstackd key file"
    place = os.fsencode(f"{socket.gethostname()}:{key_file().resolve()}")
    return f"dstackd key file {hashlib.sha256(place).hexdigest()[:8]}"
