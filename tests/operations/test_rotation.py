"""`rotate-key`: through the real command, and its races inside this process."""

import ast
from contextlib import closing
from io import BytesIO

import psycopg2
import pytest
from django.db import connection
from django.utils import timezone

from dstackd.command.first_run import check_key
from dstackd.command.rotate_key import rotate_key
from dstackd.command.storage import key_file_lock
from dstackd.core.encryption import derive_secret, encrypt, existing_keys, key_id
from dstackd.core.errors import CannotStart, Refused
from dstackd.core.models import Installation, Secret
from dstackd.core.models.installation import host_key_seed, pin_host_key
from dstackd.operations.backup_file import write_backup
from dstackd.operations.ciphertexts import encrypt_again, take_census
from dstackd.operations.snapshots import Snapshot, Table
from tests.operations.stored import check_filled, host_key, keys_in, operate, places_of_ciphertexts
from tests.support.clients import REPOSITORY
from tests.support.command import run_dstackd
from tests.support.deployments import Deployment
from tests.support.services import free_port

pytestmark = pytest.mark.xdist_group("operations")

OLD, NEW = "o" * 32, "n" * 32
FILLED = {
    "core_installation.encrypted_probe",
    "core_installation.encrypted_host_seed",
    "core_secret.encrypted_value",
    "core_user.encrypted_ssh_private_key",
    "fleets_instance.encrypted_route",
    "runs_repologin.encrypted_creds",
    "webhooks_webhook.encrypted_url",
}


def test_the_key_file_rotates_beside_a_running_server(used, data_dir, tmp_path):
    [old], port = keys_in(data_dir), free_port()
    assert places_of_ciphertexts(data_dir, [old]) >= FILLED
    with Deployment.embedded(tmp_path, ssh_port=port, host_setup_seconds=86400) as server:
        known_host = host_key(port)

        other = operate(server, "rotate-key", DSTACKD_SECRET_KEY=f"{NEW},{old}")
        assert "encrypts with another key" in other.stderr  # The server could read nothing afterwards.
        assert "until it restarts" in operate(server, "rotate-key").stdout
        new, kept = keys_in(data_dir)
        server.api.post("secrets/create_or_update", {"name": "later", "value": "x"})
        assert (kept, places_of_ciphertexts(data_dir, [old])) == (old, set())
        check_filled(server.api, used.run)

        server.kill()
        server.start()
        assert keys_in(data_dir) == [new]
        assert (data_dir / f"secret-key.{key_id(old)}.retired").read_text() == f"{old}\n"
        assert places_of_ciphertexts(data_dir, [new]) >= FILLED
        assert host_key(port) == known_host
        check_filled(server.api, used.run)


def test_a_rotation_that_was_broken_off_goes_on_with_its_key(data_dir, tmp_path):
    [old] = keys_in(data_dir)
    (data_dir / "secret-key").write_bytes(f"\ufeff{NEW}\r\n{old}\r\n".encode())

    assert run_dstackd(tmp_path, "rotate-key").returncode == 0

    assert (keys_in(data_dir), places_of_ciphertexts(data_dir, [old])) == ([NEW], set())
    assert (data_dir / "secret-key").stat().st_mode & 0o777 == 0o600


@pytest.fixture
def secret(db, settings, request):
    """Stored under OLD, in a server that now has both keys."""
    settings.EMBEDDED, settings.SECRET_KEYS = False, (OLD,)
    Installation.objects.create(encrypted_probe=encrypt("dstackd"))
    pin_host_key()
    project = request.getfixturevalue("project")
    secret = Secret.objects.create(project=project, name="hub", encrypted_value=encrypt("first"))
    settings.SECRET_KEYS = (NEW, OLD)
    return secret


def test_the_variables_old_key_can_be_dropped_afterwards(secret, settings, capsys):
    settings.SECRET_KEYS = (OLD,)
    seed = derive_secret("SSH endpoint")  # What it was before it was stored.
    settings.SECRET_KEYS = (NEW, OLD)
    assert rotate_key() == 0
    assert f"Earlier backups need {key_id(OLD)}." in capsys.readouterr().out

    settings.SECRET_KEYS = (NEW,)
    assert (Secret.objects.get().value, host_key_seed()) == ("first", seed)
    assert not take_census([NEW]).unreadable
    with pytest.raises(Refused, match="has only one key"):
        rotate_key()


def test_a_write_between_the_read_and_the_update_is_not_lost(secret):
    def write_first(execute, sql, *rest):
        if sql.startswith('UPDATE "core_secret"') and not raced:
            raced.append(True)
            Secret.objects.update(encrypted_value=encrypt("second"))
        return execute(sql, *rest)

    raced = []
    with connection.execute_wrapper(write_first):
        encrypt_again(existing_keys())

    assert (raced, Secret.objects.get().value) == ([True], "second")


def test_no_process_starts_without_the_old_key_after_an_interrupted_rotation(secret, settings):
    def interrupt(execute, sql, *rest):
        if sql.startswith('UPDATE "core_secret"'):
            raise KeyboardInterrupt
        return execute(sql, *rest)

    with connection.execute_wrapper(interrupt), pytest.raises(KeyboardInterrupt):
        rotate_key()
    settings.SECRET_KEYS = (NEW,)
    with pytest.raises(CannotStart, match="is not the one"):
        check_key()


def test_a_backup_counts_the_values_of_a_key_that_it_lacks(secret):
    rows = iter([[secret.encrypted_value], [encrypt("second")]])
    snapshot = Snapshot([], iter([Table("core_secret", ["encrypted_value"], rows)]))
    contents = write_backup(BytesIO(), snapshot, [OLD], now=timezone.now())
    assert (contents.key_ids, contents.unreadable_count) == ([key_id(OLD)], 1)


def test_a_value_that_no_key_fits_is_named_and_left(secret):
    Secret.objects.update(encrypted_value="damaged \N{SNOWMAN}")
    with pytest.raises(Refused, match=r"No key fits some values: 1 in core_secret\.encrypted_value"):
        rotate_key()
    assert Secret.objects.get().encrypted_value == "damaged \N{SNOWMAN}"


def test_it_waits_for_a_process_that_still_encrypts_with_the_old_key(secret, postgres):
    url = postgres.url(connection.settings_dict["NAME"])
    with (
        closing(psycopg2.connect(url, application_name=f"dstackd key {key_id(OLD)}")),
        pytest.raises(Refused, match="encrypts with another key"),
    ):
        rotate_key()
    assert Secret.objects.get().encrypted_value == secret.encrypted_value


def test_only_one_rotation_writes_the_key_file(settings, tmp_path):
    settings.DATA_DIR = tmp_path
    with key_file_lock(), pytest.raises(Refused, match="at work"), key_file_lock():
        pass


def statements_calling(function):
    """By file, the text of each innermost statement that calls it."""
    for package in ("backends", "dstackd", "fleets", "runs"):
        for path in (REPOSITORY / package).rglob("*.py"):
            if f"{function}(" in (source := path.read_text()):
                for node in ast.walk(ast.parse(source)):
                    if isinstance(node, ast.stmt) and not hasattr(node, "body"):
                        calls = (it.func for it in ast.walk(node) if isinstance(it, ast.Call))
                        if function in map(ast.unparse, calls):
                            yield str(path.relative_to(REPOSITORY)), ast.unparse(node)


def test_every_ciphertext_goes_where_a_rotation_looks():
    strays = {path for path, statement in statements_calling("encrypt") if "encrypted" not in statement}
    assert strays == {
        "dstackd/operations/ciphertexts.py",  # The rotation itself.
        "fleets/admin/keys.py",  # A hidden field of a form, which is never stored.
        "fleets/cloud/rentals.py",  # For `Instance.encrypted_rental`.
    }


def test_nothing_that_must_last_is_derived_from_the_key():
    assert {path for path, _ in statements_calling("derive_secret")} == {
        "dstackd/core/encryption.py",  # Sessions: everybody signs in again.
        "dstackd/core/models/installation.py",  # The host key, until it is pinned.
        "runs/workloads.py",  # The nodes' key, which one pass stores in all of their workloads.
    }
