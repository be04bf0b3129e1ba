"""`rotate-key`, and the last step of a rotation, which an embedded server takes as it starts."""

import logging
from contextlib import suppress

from django.conf import settings

from dstackd.command import first_run, storage
from dstackd.core.encryption import existing_keys, key_file, key_id
from dstackd.core.errors import Refused
from dstackd.core.models.installation import pin_host_key
from dstackd.operations import rotation

logger = logging.getLogger(__name__)


def rotate_key() -> int:
    with storage.explained_failures():
        storage.require_used_database()
        storage.require_migrated()
        first_run.check_key()
        rotation.require_one_key_source(others := storage.other_key_sources())
        pin_host_key()
        return _rotate_variable() if settings.SECRET_KEYS else _rotate_file(is_alone=not others)


def finish_rotation() -> None:
    """For an embedded server that holds its folder, and has not begun to work."""
    if not settings.SECRET_KEYS and len(existing_keys()) > 1:
        with suppress(Refused), storage.key_file_lock():  # A `rotate-key` at work: the next start, then.
            rotation.rotate()
            logger.info("The rotation of the secret key is finished. %s", _retire())


def _rotate_variable() -> int:
    if len(settings.SECRET_KEYS) == 1:
        raise Refused(
            "DSTACKD_SECRET_KEY has only one key. Make a new one with `openssl rand -hex 32`, "
            "and restart every process with DSTACKD_SECRET_KEY=NEW,OLD. Then try again with that."
        )
    _rotate()
    old = ", ".join(map(key_id, settings.SECRET_KEYS[1:]))
    print(f"Now keep only the first key in DSTACKD_SECRET_KEY, and restart. Earlier backups need {old}.")
    return 0


def _rotate_file(*, is_alone: bool) -> int:
    with storage.key_file_lock():
        if len(existing_keys()) == 1:
            rotation.add_key_to_file()
        _rotate()
        if is_alone and (settings.EMBEDDED or not rotation.other_connections()):  # One may have started.
            print(_retire())
        else:
            until = "it restarts" if settings.EMBEDDED else "you stop it and run this again"
            print(f"The server is running, so the old key stays in {key_file()} until {until}.")
    return 0


def _rotate() -> None:
    count, left = rotation.rotate()
    print(f"Values encrypted again, with the key {key_id(existing_keys()[0])}: {count}.")
    if left.unreadable:
        raise Refused(
            f"No key fits some values: {left.losses}. "
            f"Add their key to the end of {first_run.key_source()}, and try again."
        )


def _retire() -> str:
    return f"Only earlier backups need {', '.join(map(str, rotation.retire_old_keys()))}."
