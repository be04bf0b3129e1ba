"""Encryption at rest. The first secret key encrypts and any of them decrypts, so that keys can rotate."""

import base64
import hmac
import secrets
from functools import cache
from pathlib import Path

from cryptography.fernet import Fernet, MultiFernet
from django.conf import settings

from dstackd.core.private_files import read_or_create

KEY_FILE = "secret-key"


def encrypt(text: str) -> str:
    return _cipher(_secret_keys()).encrypt(text.encode()).decode()


def decrypt(ciphertext: str) -> str:
    """Raises `InvalidToken` if none of the keys fits."""
    return _cipher(_secret_keys()).decrypt(ciphertext).decode()


def signing_key() -> str:
    """Django's SECRET_KEY, which signs the admin's sessions."""
    return derive_secret("signing").hex()


def derive_secret(purpose: str) -> bytes:
    """32 bytes that every process of the server comes to, without storing them."""
    return _derive(_secret_keys()[0], purpose)


def _secret_keys() -> tuple[str, ...]:
    return settings.SECRET_KEYS or (_key_on_disk(settings.DATA_DIR),)


@cache
def _key_on_disk(data_dir: Path) -> str:
    return read_or_create(data_dir / KEY_FILE, secrets.token_hex)


@cache
def _cipher(keys: tuple[str, ...]) -> MultiFernet:
    return MultiFernet(Fernet(base64.urlsafe_b64encode(_derive(key, "encryption"))) for key in keys)


def _derive(key: str, purpose: str) -> bytes:
    return hmac.digest(key.encode(), purpose.encode(), "sha256")
