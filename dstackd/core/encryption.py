"""Encryption at rest. The first secret key encrypts and any of them decrypts, so that keys can rotate."""

import base64
import hmac
import secrets
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings

from dstackd.core import private_files
from dstackd.core.errors import CannotStart

KEY_FILE = "secret-key"


def encrypt(text: str) -> str:
    """Store the result, as it is, in a column named `encrypted_*`. A rotation looks nowhere else."""
    return _cipher(_secret_keys()).encrypt(text.encode()).decode()


def decrypt(ciphertext: str) -> str:
    """Raises `InvalidToken` if none of the keys fits."""
    return _cipher(_secret_keys()).decrypt(ciphertext).decode()


def signing_key() -> str:
    """Django's SECRET_KEY, which signs the admin's sessions."""
    return derive_secret("signing").hex()


def derive_secret(purpose: str) -> bytes:
    """32 bytes that every process of the server comes to, without storing them. A rotation changes them.

    Of the file's keys it takes the oldest, which unlike the first never changes under a running process.
    """
    return _derive(_secret_keys()[0 if settings.SECRET_KEYS else -1], purpose)


def existing_keys() -> tuple[str, ...]:
    """Empty if there is none yet. Unlike the functions above, it makes none."""
    if settings.SECRET_KEYS:
        return tuple(settings.SECRET_KEYS)
    try:
        status = key_file().stat()
    except FileNotFoundError:
        return ()
    return _keys_in(key_file(), (status.st_ino, status.st_mtime_ns, status.st_size))


def key_file() -> Path:
    return Path(settings.DATA_DIR, KEY_FILE)


def key_id(key: str) -> str:
    """Names a key without giving it away."""
    return _derive(key, "id").hex()[:8]


def key_of(ciphertext: str, keys: Sequence[str]) -> str | None:
    """The key that it was encrypted with, if that is among them."""
    for key in keys:
        try:
            _cipher((key,)).decrypt(ciphertext)
        except (InvalidToken, ValueError):
            continue
        return key
    return None


def _secret_keys() -> tuple[str, ...]:
    if not (keys := existing_keys()):
        private_files.read_or_create(key_file(), secrets.token_hex)
        if not (keys := existing_keys()):
            raise CannotStart(
                f"{key_file()} is empty. Put the key back or, if nothing is stored yet, delete the file."
            )
    return keys


@cache
def _keys_in(path: Path, _version: tuple[int, ...]) -> tuple[str, ...]:
    """One on each line. A rotation adds one in front, and a running server must follow at once."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return tuple(filter(None, map(str.strip, lines)))


@cache
def _cipher(keys: tuple[str, ...]) -> MultiFernet:
    return MultiFernet(Fernet(base64.urlsafe_b64encode(_derive(key, "encryption"))) for key in keys)


def _derive(key: str, purpose: str) -> bytes:
    return hmac.digest(key.encode(), purpose.encode(), "sha256")
