"""The installed package does its job with no checkout in sight."""

import re
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from pathlib import Path
from urllib.parse import urljoin

import pytest

from tests.support.clients import REPOSITORY
from tests.support.command import up_and_exit
from tests.support.deployments import kill_processes_of, server_environment
from tests.support.ports import free_port
from tests.support.releases import PACKAGES


def call(*command, cwd=None):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def pip(*arguments):
    call(sys.executable, "-m", "pip", "--quiet", *arguments)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A new git repository with the package's files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(REPOSITORY / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "--message", "Everything")
    return folder


@pytest.fixture(params=["wheel", "git"])
def installed(request, source, tmp_path):
    """The `bin` folder of a new environment, which borrows only the dependencies from this one."""
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    requirement = f"git+{source.as_uri()}"
    if request.param == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        [requirement] = tmp_path.glob("*.whl")
    pip("--python", environment / "bin" / "python", "install", "--no-deps", requirement)
    # A folder named in a .pth file has its own .pth files ignored, and so the editable checkout stays out.
    [site_packages] = environment.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return environment / "bin"


def fetch(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.headers.get_content_type(), response.read().decode()


def test_the_installed_command_runs_the_example_and_serves_the_admin(installed, tmp_path):
    where = f"for name in {PACKAGES}: print(__import__(name).__file__)"
    for path in call(installed / "python", "-I", "-c", where).splitlines():
        assert Path(path).is_relative_to(installed.parent)

    example = shutil.copy(REPOSITORY / "examples" / "hello.dstack.yml", tmp_path)
    process = up_and_exit(tmp_path, example, program=installed / "dstackd")
    assert process.returncode == 0, process.stderr
    assert {"Hello from dstackd", "step 3 of 3"} <= set(process.stdout.splitlines())

    port = free_port()
    command = [installed / "dstackd", "up", "--port", str(port), "--data-dir", tmp_path / "data"]
    with subprocess.Popen(
        command, env=server_environment(tmp_path), cwd=tmp_path, stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline() == b"dstackd is ready.\n"
            address = f"http://127.0.0.1:{port}/admin/"
            _, page = fetch(address)
            assert 'type="password"' in page
            sheets = re.findall(r'href="([^"]+\.css)"', page)
            assert {fetch(urljoin(address, sheet))[0] for sheet in sheets} == {"text/css"}
        finally:
            server.kill()
            kill_processes_of(tmp_path / "data")
