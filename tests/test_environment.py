from pathlib import Path

import pytest

from dstackd.core.errors import CannotStart
from dstackd.environment import read_environment

URLS = {"DATABASE_URL": "postgresql://me:hunter2@db/dstackd", "REDIS_URL": "redis://:hunter2@cache/0"}


def read(**variables):
    return read_environment({f"DSTACKD_{name}": value for name, value in variables.items()})


REFUSALS = {
    "a database alone": ({"DATABASE_URL": URLS["DATABASE_URL"]}, "REDIS_URL"),
    "Redis alone": ({"REDIS_URL": URLS["REDIS_URL"]}, "DATABASE_URL"),
    "another database": (URLS | {"DATABASE_URL": "mysql://me:hunter2@db/x"}, "DATABASE_URL"),
    "a password where the port goes": (URLS | {"REDIS_URL": "redis://me:hunter2/0"}, "REDIS_URL"),
    "an unclosed address": (URLS | {"REDIS_URL": "redis://:hunter2@[::1/0"}, "REDIS_URL"),
    "a Redis database by name": (URLS | {"REDIS_URL": "redis://:hunter2@cache/dstackd"}, "REDIS_URL"),
    "a short key": ({"SECRET_KEY": "hunter2"}, "SECRET_KEY"),
    "a short second key": ({"SECRET_KEY": "k" * 32 + ",hunter2"}, "SECRET_KEY"),
    "a token with a space": ({"ADMIN_TOKEN": "hunter2 x"}, "ADMIN_TOKEN"),
    "a token beyond ASCII": ({"ADMIN_TOKEN": "hunter2é"}, "ADMIN_TOKEN"),
    "an origin with a path": ({"PUBLIC_URL": "https://example.com/gpu"}, "PUBLIC_URL"),
    "an origin without a scheme": ({"PUBLIC_URL": "example.com"}, "PUBLIC_URL"),
    "an origin with no valid port": ({"PUBLIC_URL": "https://example.com:https"}, "PUBLIC_URL"),
    "an issuer with an unclosed address": (
        {"OIDC_ISSUER": "https://[::1", "OIDC_CLIENT_ID": "a"},
        "OIDC_ISSUER",
    ),
    "an SSH address with a user": ({"SSH_ADDRESS": "me@example.com"}, "SSH_ADDRESS"),
    "an SSH address with no port": ({"SSH_ADDRESS": "example.com:70000"}, "SSH_ADDRESS"),
    "a services' host with a port": ({"SERVICES_HOST": "apps.example:80"}, "SERVICES_HOST"),
    "the admin's host for services": (
        {"SERVICES_HOST": "A.example", "PUBLIC_URL": "http://a.example:1"},
        "SERVICES_HOST",
    ),
    "negative blocks": ({"LOCAL_BLOCKS": "-1"}, "LOCAL_BLOCKS"),
    "too many blocks": ({"LOCAL_BLOCKS": "1025"}, "LOCAL_BLOCKS"),
    "an endless number": ({"LOG_QUOTA_MIB": "9" * 5000}, "LOG_QUOTA_MIB"),
    "no threads": ({"WEB_THREADS": "0"}, "WEB_THREADS"),
    "two lines": ({"WORKER_THREADS": "1\n2"}, "WORKER_THREADS"),
    "an unclear flag": ({"MANAGERS_MANAGE_SECRETS": "maybe"}, "MANAGERS_MANAGE_SECRETS"),
    "an unknown level": ({"LOG_LEVEL": "loud"}, "LOG_LEVEL"),
    "the home of nobody": ({"DATA_DIR": "~no-such-user/data"}, "DATA_DIR"),
}


@pytest.mark.parametrize(("variables", "named"), REFUSALS.values(), ids=REFUSALS.keys())
def test_a_refusal_is_one_line_that_names_the_variable_and_no_secret(variables, named):
    with pytest.raises(CannotStart, match=f"DSTACKD_{named}") as refusal:
        read(**variables)
    assert "\n" not in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_blank_means_unset():
    environment = read(DATABASE_URL=" ", LOCAL_BLOCKS="", DATA_DIR="")
    assert environment == read()
    assert (environment.database_url, environment.data_dir) == (None, Path.home() / ".dstackd")
    assert not environment.managers_manage_secrets


def test_zero_is_a_value():
    environment = read(LOCAL_BLOCKS="0", LOG_QUOTA_MIB="0")
    assert (environment.local_blocks, environment.log_quota_mib) == (0, 0)


def test_case_spaces_and_a_last_slash_are_forgiven():
    environment = read(MANAGERS_MANAGE_SECRETS="TRUE", PUBLIC_URL="https://a.example/ , http://b.example:1")
    assert environment.managers_manage_secrets
    assert environment.public_origins == ("https://a.example", "http://b.example:1")


def test_printing_the_environment_shows_no_secret():
    assert "hunter2" not in repr(read(**URLS, SECRET_KEY="hunter2" * 5, ADMIN_TOKEN="hunter2"))
