"""Real data for a server, and ways to look at it that share no code with the commands under test."""

import re
import sqlite3
import subprocess
from contextlib import closing

from dstackd.core.encryption import key_of
from tests.support.code import archive, upload
from tests.support.command import run_to_end
from tests.support.deployments import DSTACKD
from tests.support.fleets import SshFleet
from tests.support.keys import Key

SECRET = "hunter2 \N{SNOWMAN}\n'quoted'"
OUTPUT = b"caf\xc3\xa9 \x00\xff\n"
ALLOWANCE = {"max_gpus": {"h100": 8}, "monthly_budget": 99.5, "queue_duration": 3600}
FERNET_TOKEN = re.compile(r"gAAAAA[A-Za-z0-9_=-]{90,}")


def fill(api, folder, closed_port):
    """Returns a finished run, which printed `OUTPUT`."""
    api.post("secrets/create_or_update", {"name": "hub", "value": SECRET})
    assert upload(api, archive({"weights": bytes(range(256)) * 2500})).status == 200
    login = {"clone_url": "https://git.test/a.git", "oauth_token": "hunter3"}
    info = {"repo_type": "remote", "repo_name": "a"}
    api.post("repos/init", {"repo_id": "a", "repo_info": info, "repo_creds": login})
    run = api.wait(api.submit(r"printf 'caf\303\251 \000\377\n'", name="first"))
    host = {"hostname": "127.0.0.1", "port": closed_port, "user": "me", **Key(folder / "key").fields()}
    SshFleet(api).apply(host)
    api.post(
        "webhooks/create", {"name": "chat", "url": f"http://127.0.0.1:{closed_port}/", "kinds": ["volume"]}
    )
    api.post("allowances/set", ALLOWANCE)
    return run


def check_filled(api, run):
    assert api.post("secrets/get", {"name": "hub"})["value"] == SECRET
    assert api.post("allowances/list")[0].items() >= ALLOWANCE.items()
    assert api.logs(run) == OUTPUT
    assert api.get(run)["run_spec"] == run["run_spec"]


def operate(server, *arguments, **variables):
    """Runs a command beside a deployment, with its settings, and leaves its jobs alone."""
    return run_to_end([DSTACKD, *arguments], env=server.environment | variables, cwd=server.folder)


def execute(data_dir, sql):
    with closing(sqlite3.connect(data_dir / "dstackd.db", isolation_level=None)) as database:
        return database.execute(sql).fetchall()


def tables_of(data_dir):
    """Each table's rows, as a set of the columns' names and values."""
    with closing(sqlite3.connect(data_dir / "dstackd.db")) as database:
        database.row_factory = lambda cursor, row: frozenset(
            zip([column[0] for column in cursor.description], row, strict=True)
        )
        names = {name for (name,) in execute(data_dir, "SELECT name FROM sqlite_master WHERE type = 'table'")}
        kept = names - {"django_migrations", "sqlite_sequence"}
        return {name: set(database.execute(f"SELECT * FROM {name}")) for name in kept}


def places_of_ciphertexts(data_dir, keys):
    """Of those that these keys open, in any column, whole or within a value."""
    return {
        f"{table}.{column}"
        for table, rows in tables_of(data_dir).items()
        for row in rows
        for column, value in row
        if any(key_of(token, keys) for token in FERNET_TOKEN.findall(str(value)))
    }


def keys_in(data_dir):
    return (data_dir / "secret-key").read_text().split()


def host_key(port):
    command = ["ssh-keyscan", "-T", "60", "-t", "ed25519", "-p", str(port), "127.0.0.1"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]
