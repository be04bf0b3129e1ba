"""docker/, without an engine: Compose reads the file, and bubblewrap stands for each container."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest
import yaml

from tests.operations.stored import host_key
from tests.support import migrated
from tests.support.api import Api
from tests.support.clients import REPOSITORY
from tests.support.services import free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("docker")

DOCKERFILE = [
    line.split(" ", 1)
    for line in (REPOSITORY / "docker/Dockerfile").read_text().splitlines()
    if line[:1].isupper()
]
IMAGE = dict(DOCKERFILE)  # The last stage has the last word.
SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "DSTACKD_SECRET_KEY", "DSTACKD_ADMIN_TOKEN")


def compose_config(folder):
    command = ["docker-compose", "config"]  # It calls no engine.
    return subprocess.run(
        command, cwd=folder, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
    )


@pytest.fixture
def folder(tmp_path):
    """A copy of docker/, with its .env file."""
    folder = shutil.copytree(
        REPOSITORY / "docker", tmp_path / "docker", ignore=shutil.ignore_patterns(".env")
    )
    subprocess.run([folder / "make-env"], check=True, capture_output=True)
    return folder


def test_make_env_writes_new_private_secrets_once(folder):
    text = (folder / ".env").read_text()
    assert len({re.search(rf"^{name}=([0-9a-f]{{64}})$", text, re.M)[1] for name in SECRETS}) == 4
    assert (folder / ".env").stat().st_mode & 0o777 == 0o600
    assert subprocess.run([folder / "make-env"], capture_output=True).returncode == 1
    assert (folder / ".env").read_text() == text


def test_compose_refuses_to_start_without_passwords(folder):
    uses = re.findall(r"\$\{(\w+)(..)", (folder / "compose.yaml").read_text())
    assert {use for use in uses if use[0] in SECRETS} == {(name, ":?") for name in SECRETS}
    (folder / ".env").write_text("")
    process = compose_config(folder)
    assert process.returncode != 0
    assert "run docker/make-env" in process.stderr


def install(folder):
    """From what .dockerignore lets into the build. Only the dependencies are borrowed from here."""
    source = folder / "source"
    source.mkdir()
    for name in re.findall(r"^!(.+)$", (REPOSITORY / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy)(REPOSITORY / name, source / name)
    venv.create(folder / "opt", symlinks=True)
    [line] = [text for kind, text in DOCKERFILE if kind == "RUN" and "pip install" in text]
    arguments = [word.replace("/source", str(source)) for word in shlex.split(line)[1:]]
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", folder / "opt/bin/python"]
    subprocess.run([*pip, *arguments, "--no-deps"], check=True)
    shutil.rmtree(source)
    [site_packages] = folder.glob("opt/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


class Containers:
    """Each has a host name of its own, no privileges, and a file system that it can only read."""

    def __init__(self, folder, services, addresses):
        text = json.dumps(services).replace("$$", "$")
        for inside, here in addresses.items():
            text = text.replace(inside, here)
        self.folder, self.services = folder, json.loads(text)
        variables = IMAGE["ENV"].replace("$PATH", os.environ["PATH"]).replace("/opt/dstackd", f"{folder}/opt")
        self._image_variables = dict(word.split("=", 1) for word in shlex.split(variables))

    def start(self, name, stack, *more):
        service = self.services[name]
        command = [
            *(json.loads(IMAGE["ENTRYPOINT"]) if "build" in service else []),
            *service["command"],
            *more,
        ]
        process = stack.enter_context(subprocess.Popen(**self._inside(name, command)))
        stack.callback(process.kill)
        return process

    def run(self, name, *command):
        return subprocess.run(**self._inside(name, command), capture_output=True, text=True, timeout=120)

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        return self.run(name, *(["sh", "-c"] if kind == "CMD-SHELL" else []), *command).returncode == 0

    def _inside(self, name, command):
        user, group = IMAGE["USER"].split(":")
        walls = f"--unshare-user --uid {user} --gid {group} --unshare-uts --hostname {name} --unshare-pid"
        files = "--die-with-parent --cap-drop ALL --ro-bind / / --dev /dev"
        if self.services[name].get("tmpfs") == ["/tmp"]:
            files += " --tmpfs /var/tmp"  # Python's next choice. /tmp has the installed package.
        variables = self._image_variables | self.services[name]["environment"]
        return {"args": ["bwrap", *walls.split(), *files.split(), *command], "env": variables, "cwd": "/"}


def get(port, path, **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.headers, response.read().decode()


def test_the_services_work_as_the_files_describe_them(folder, postgres, tmp_path):
    web, ssh, redis = free_port(), free_port(), free_port()
    with (folder / ".env").open("a") as file:
        file.write(f"DSTACKD_PUBLIC_URL=https://gpu.test\nDSTACKD_SSH_PORT={ssh}\n")
    config = compose_config(folder)
    assert config.returncode == 0, config.stderr
    services = yaml.safe_load(config.stdout)["services"]
    users = {name: service.get("user", IMAGE["USER"]).split(":")[0] for name, service in services.items()}
    assert users == dict.fromkeys(["web", "worker", "beat"], "10001") | {
        "postgres": "postgres",
        "redis": "redis",
    }
    assert "3022" in str(services["web"]["ports"])
    addresses = {
        "postgresql://dstackd@postgres:5432/dstackd": migrated.create_postgres_database(postgres),
        '"5432"': f'"{postgres.port}"',
        "redis:6379": f"127.0.0.1:{redis}",
        "port 6379": f"bind 127.0.0.1\\nport {redis}",
        "-p 6379": f"-p {redis}",
        "127.0.0.1:3000": f"127.0.0.1:{web}",
        "0.0.0.0": "127.0.0.1",
    }
    install(tmp_path)
    containers = Containers(tmp_path, services, addresses)
    url = containers.services["web"]["environment"]["DSTACKD_DATABASE_URL"]

    with ExitStack() as stack:
        assert not any(map(containers.is_healthy, ["redis", "web"]))
        containers.start("redis", stack)
        wait_until(lambda: containers.is_healthy("redis"))
        assert "NOAUTH" in containers.run("beat", "redis-cli", "-p", str(redis), "ping").stdout
        containers.start("web", stack, "--port", str(web))
        containers.start("worker", stack)
        wait_until(lambda: roles_at_work(postgres, url) == {"web", "worker"}, timeout=120)
        assert not containers.is_healthy("beat")
        containers.start("beat", stack)
        wait_until(lambda: get(web, "/readiness")[0] == 200, timeout=120)
        for name in services:
            wait_until(lambda name=name: containers.is_healthy(name), timeout=180, what=name)
        doctor = ["env", "-u", "DSTACKD_PUBLIC_URL", "dstackd", "doctor"]  # That name is made up.
        wait_until(lambda: containers.run("web", *doctor).returncode == 0, timeout=180, what="doctor")

        token = containers.services["web"]["environment"]["DSTACKD_ADMIN_TOKEN"]
        assert Api.over_http(f"http://127.0.0.1:{web}", token).post("/api/users/get_my_user")["username"]
        assert host_key(ssh)
        check_the_admin_behind_tls(web)
        # Were the processes' connections not named for their key, this would go ahead.
        keys = f"DSTACKD_SECRET_KEY={'n' * 32},{services['web']['environment']['DSTACKD_SECRET_KEY']}"
        assert (
            "encrypts with another key" in containers.run("web", "env", keys, "dstackd", "rotate-key").stderr
        )


def roles_at_work(postgres, url):
    return {role for (role,) in postgres.query("SELECT role FROM monitoring_presence", url=url)}


def check_the_admin_behind_tls(port):
    status, headers, _ = get(port, "/admin/login/")
    assert (status, headers["Location"]) == (301, "https://gpu.test/admin/login/")
    status, headers, page = get(port, "/admin/login/", **{"X-Forwarded-Proto": "https"})
    assert (status, headers["Strict-Transport-Security"]) == (200, "max-age=31536000")
    assert {get(port, path)[0] for path in re.findall(r'"(/static/[^"]+)"', page)} == {200}
