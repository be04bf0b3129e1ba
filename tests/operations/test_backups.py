"""`backup`, `restore` and `move-to-postgres`, through the real command."""

import gzip
import json
import shutil
from datetime import datetime
from uuid import uuid4

import pytest
from django.db.migrations.loader import MigrationLoader

from dstackd.command import storage, transfers
from dstackd.core.encryption import key_id
from dstackd.core.errors import CannotStart, Refused
from tests.e2e.test_recovery import GatedJob
from tests.operations.stored import check_filled, execute, keys_in, operate, tables_of
from tests.support.command import only_line, run_dstackd
from tests.support.deployments import Deployment

NO_REDIS = "redis://127.0.0.1:1/0"

pytestmark = pytest.mark.xdist_group("operations")


def write_lines(path, values):
    text = "".join(json.dumps(value, separators=(",", ":")) + "\n" for value in values)
    path.write_bytes(gzip.compress(text.encode()))


def handwritten(path, migrations, table, row):
    """As the first release with backups writes them, which every later one must read."""
    values = [
        {
            "dstackd_backup": 1,
            "release": "0.1.0",
            "taken_at": "2026-01-02T03:04:05Z",
            "migrations": migrations,
        },
        {"table": table, "columns": list(row)},
        list(row.values()),
        None,
        {"row_count": 1, "key_ids": []},
    ]
    write_lines(path, values)


def meaning(tables):
    """The two databases spell JSON and times in their own ways."""

    def read(column, value):
        if isinstance(value, str) and value.startswith(("{", "[")):
            return json.dumps(json.loads(value), sort_keys=True)
        return datetime.fromisoformat(value) if value and column.endswith("_at") else value

    return {
        name: {frozenset((column, read(column, value)) for column, value in row) for row in rows}
        for name, rows in tables.items()
    }


def test_a_backup_is_private_and_names_its_key_without_holding_it(used):
    [key] = keys_in(used.data_dir)
    assert used.backup.returncode == 0, used.backup.stderr
    assert f"needs the secret key {key_id(key)}, from {used.data_dir}/secret-key" in used.backup.stdout
    [path] = used.folder.glob("*backup.gz*")
    assert path.stat().st_mode & 0o777 == 0o600
    content = gzip.decompress(path.read_bytes())
    assert key.encode() not in content
    assert b"hunter" not in content


def test_a_running_job_and_every_value_survive_a_move_a_backup_and_a_restore(
    used, data_dir, postgres, redis, tmp_path
):
    urls = {"DSTACKD_DATABASE_URL": postgres.create_database(), "DSTACKD_REDIS_URL": redis.url}
    with Deployment.embedded(tmp_path) as server:
        job = GatedJob(server.api, tmp_path)
        server.kill()
        execute(data_dir, "UPDATE fleets_instance SET link_epoch = 0")  # As in a backup: the host is ahead.
        before = tables_of(data_dir) | {"fleets_link": set(), "monitoring_presence": set()}

        moved = operate(server, "move-to-postgres", **urls)
        assert "DSTACKD_LOCAL_BLOCKS=4" in moved.stdout, moved.stderr
        assert "has this server's data already" in operate(server, "move-to-postgres", **urls).stderr
        assert operate(server, "backup", "b.gz", **urls).returncode == 0
        restored = operate(
            server, "restore", "b.gz", "--data-dir", "new", DSTACKD_SECRET_KEY=keys_in(data_dir)[0]
        )
        assert restored.returncode == 0, restored.stderr
        assert {path.name for path in (tmp_path / "new").iterdir()} == {"dstackd.db", "lock"}
        assert (tmp_path / "new" / "dstackd.db").stat().st_mode & 0o777 == 0o600
        assert meaning(tables_of(tmp_path / "new")) == meaning(before)

        server.environment |= urls
        server.start()
        job.finish()
        job.check()  # Its output and events are new rows, so the sequences have been reset.
        check_filled(server.api, used.run)
    assert [path.name for path in data_dir.glob("dstackd.db*")] == ["dstackd.db.moved"]


def test_no_embedded_server_starts_where_one_has_moved_away(settings, tmp_path):
    settings.DATA_DIR = tmp_path
    (tmp_path / "dstackd.db.moved").touch()
    with pytest.raises(CannotStart, match="has moved to PostgreSQL"):
        storage.claim_data_dir()
    assert not (tmp_path / "dstackd.db").exists()


def test_an_earlier_releases_backup_is_migrated(postgres, tmp_path):
    migrations = [
        key
        for key in MigrationLoader(None).graph.nodes
        if key[0] in ("auth", "contenttypes") or key == ("core", "0001_initial")
    ]
    row = {"id": str(uuid4()), "encrypted_probe": "x", "configured_token_digest": ""}
    handwritten(tmp_path / "b.gz", migrations, "core_installation", row)
    url = postgres.create_database()

    process = run_dstackd(tmp_path, "restore", "b.gz", database_url=url, redis_url=NO_REDIS)

    assert process.stdout.startswith("Restored 1 rows, as of 2026-01-02 03:04:05 UTC."), process.stderr
    query = (
        "SELECT encrypted_probe, encrypted_host_seed, (SELECT count(*) FROM runs_run) FROM core_installation"
    )
    assert postgres.query(query, url=url) == [("x", "", 0)]


def test_a_restore_that_fails_on_its_way_leaves_no_table(postgres, tmp_path):
    row = {"session_key": "x" * 41, "session_data": "", "expire_date": "2026-01-02 03:04:05+00:00"}
    handwritten(tmp_path / "b.gz", [["sessions", "0001_initial"]], "django_session", row)
    url = postgres.create_database()

    line = only_line(run_dstackd(tmp_path, "restore", "b.gz", database_url=url, redis_url=NO_REDIS))

    assert line.startswith("Nothing was written, as the database refused the data: value too long")
    assert postgres.query("SELECT * FROM pg_tables WHERE schemaname = 'public'", url=url) == []


def test_a_move_to_a_database_in_use_changes_neither(data_dir, postgres, tmp_path):
    before, url = tables_of(data_dir), postgres.create_database()
    postgres.query("CREATE TABLE theirs ()", url=url)

    line = only_line(run_dstackd(tmp_path, "move-to-postgres", database_url=url, redis_url=NO_REDIS))

    assert "is not empty: it has theirs" in line
    assert tables_of(data_dir) == before


def _newer(source, path):
    handwritten(path, [["runs", "9999_later"]], "runs_later", {})


def _altered(source, path):
    """Under the old checksum. A flipped bit might only choose another copy of the same bytes."""
    data = source.read_bytes()
    path.write_bytes(gzip.compress(gzip.decompress(data).replace(b"main", b"maim"))[:-8] + data[-8:])


BAD_FILES = {
    "missing": (lambda source, path: None, "No such file"),
    "empty": (lambda source, path: path.touch(), "not a file that `dstackd backup` wrote"),
    "another gzip": (lambda source, path: path.write_bytes(gzip.compress(b"{}")), "not a file that"),
    "cut short": (lambda source, path: path.write_bytes(source.read_bytes()[:-9]), "damaged or cut short"),
    "altered": (_altered, "damaged or cut short"),
    "newer": (_newer, "from the newer release 0.1.0, with the migration runs.9999_later"),
    "another key": (shutil.copy, r"needs the secret key \w{8}, but DSTACKD_SECRET_KEY has only \w{8}"),
}


@pytest.mark.parametrize(("make", "message"), BAD_FILES.values(), ids=BAD_FILES.keys())
def test_a_restore_refuses_before_it_writes(used, settings, tmp_path, make, message):
    settings.DATA_DIR = tmp_path / "data"
    make(used.folder / "backup.gz", tmp_path / "b.gz")
    with pytest.raises(Refused, match=message):
        transfers.restore(tmp_path / "b.gz")  # This test has no access to a database.
    assert not settings.DATA_DIR.exists()


def test_a_backup_replaces_nothing_but_a_backup(db, settings, tmp_path):
    settings.EMBEDDED = False
    (path := tmp_path / "secret-key").write_text("precious")
    with pytest.raises(Refused, match="is no backup"):
        transfers.back_up(path)
    assert path.read_text() == "precious"
