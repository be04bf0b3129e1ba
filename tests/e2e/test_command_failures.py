"""A server that cannot start says why in one line."""

import shutil
import socket
import sqlite3
from contextlib import closing

import pytest

from tests.support import migrated
from tests.support.command import only_line, run_dstackd, up_and_exit

PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def used_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("used")
    migrated.add_sqlite_database(folder / "data")
    assert up_and_exit(folder).returncode == 0
    return folder / "data"


@pytest.fixture
def data_dir(used_folder, tmp_path):
    """A data folder that a server has used."""
    return shutil.copytree(used_folder, tmp_path / "data")


@pytest.fixture
def closed_port():
    """Bound, so that it stays ours, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def execute(data_dir, sql):
    with closing(sqlite3.connect(data_dir / "dstackd.db", isolation_level=None)) as database:
        return database.execute(sql).fetchall()


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        line = only_line(run_dstackd(tmp_path, "up", "--port", str(port)))
    assert line.startswith(f"Cannot listen on 127.0.0.1 port {port}: address already in use.")
    assert not (tmp_path / "data").exists()


def test_the_ssh_endpoints_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        line = only_line(run_dstackd(tmp_path, "up", "--port", "0", ssh_port=port))
    assert line.startswith(f"Cannot listen on 127.0.0.1 port {port}: address already in use.")
    assert "DSTACKD_SSH_PORT" in line


def test_an_unreachable_database(tmp_path, redis, closed_port):
    url = f"postgresql://user:{PASSWORD}@127.0.0.1:{closed_port}/dstackd"
    line = only_line(up_and_exit(tmp_path, database_url=url, redis_url=redis.url))
    assert line.startswith("The database (DSTACKD_DATABASE_URL) cannot be used: ")
    assert "refused" in line
    assert PASSWORD not in line


def test_an_unreachable_redis(tmp_path, postgres, closed_port):
    url = f"redis://:{PASSWORD}@127.0.0.1:{closed_port}/0"
    line = only_line(run_dstackd(tmp_path, "worker", database_url=postgres.create_database(), redis_url=url))
    assert line.startswith("Redis (DSTACKD_REDIS_URL) cannot be reached: ")
    assert PASSWORD not in line


def test_a_data_folder_from_a_newer_release(data_dir):
    execute(
        data_dir, "INSERT INTO django_migrations (app, name, applied) VALUES ('runs', '9999_x', '2099-01-01')"
    )
    assert "is from a newer release, with the migration runs.9999_x" in only_line(
        up_and_exit(data_dir.parent)
    )


def test_a_file_that_is_no_database(data_dir):
    execute(data_dir, "PRAGMA wal_checkpoint(TRUNCATE)")
    (data_dir / "dstackd.db").write_bytes(b"junk" * 4096)
    assert only_line(up_and_exit(data_dir.parent)).endswith(
        f"{data_dir} cannot be used: file is not a database"
    )


def test_a_database_with_a_damaged_table(data_dir):
    [(page,)] = execute(data_dir, "SELECT rootpage FROM sqlite_master WHERE name = 'fleets_instance'")
    [(size,)] = execute(data_dir, "PRAGMA page_size")
    with (data_dir / "dstackd.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    assert only_line(up_and_exit(data_dir.parent)).endswith(
        "cannot be used: database disk image is malformed"
    )


def test_a_data_folder_in_use(deploy, tmp_path):
    server = deploy("embedded")
    line = only_line(up_and_exit(tmp_path, data_dir=server.data_dir))
    assert line == f"Another dstackd is using the data folder {server.data_dir}."
    assert server.api.wait(server.api.submit())["status"] == "done"


@pytest.mark.parametrize("mode", ["embedded", "production"])
def test_a_data_folder_that_cannot_be_written(tmp_path, request, mode):
    (tmp_path / "file").touch()  # In the way even of root, whom modes do not bind.
    settings = {"data_dir": tmp_path / "file" / "data"}
    if mode == "production":
        settings |= {
            "database_url": migrated.create_postgres_database(request.getfixturevalue("postgres")),
            "redis_url": request.getfixturevalue("redis").url,
            "secret_key": "k" * 32,
            "admin_token": "a-token",
            "local_blocks": 1,
        }
    line = only_line(up_and_exit(tmp_path, **settings))
    assert line == f"The data folder {settings['data_dir']} cannot be used: Not a directory."


def test_the_wrong_secret_key(data_dir):
    line = only_line(up_and_exit(data_dir.parent, secret_key=PASSWORD * 5))
    assert line.startswith("DSTACKD_SECRET_KEY is not the one that this database was encrypted with.")
    assert PASSWORD not in line


def test_a_damaged_key_file(data_dir):
    (data_dir / "secret-key").write_bytes(b"\xff" * 64)
    assert only_line(up_and_exit(data_dir.parent)).startswith(
        f"The key in {data_dir}/secret-key is not the one"
    )


def test_a_role_without_shared_services(tmp_path):
    line = only_line(run_dstackd(tmp_path, "web", "--port", "0"))
    assert line.startswith("`dstackd web` needs DSTACKD_DATABASE_URL and DSTACKD_REDIS_URL.")
