import secrets
import subprocess
import sys

from tests.support.clients import REPOSITORY
from tests.support.deployments import server_environment


def test_djangos_deployment_checks_find_nothing_in_production(tmp_path):
    environment = server_environment(
        tmp_path,
        database_url="postgresql://127.0.0.1:1/dstackd",
        redis_url="redis://127.0.0.1:1/0",
        secret_key=secrets.token_hex(),
        public_url="https://gpu.example.com",
    )
    command = [sys.executable, REPOSITORY / "manage.py", "check", "--deploy", "--fail-level", "DEBUG"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    # Silenced: user names' uniqueness, and HSTS for subdomains and for the preload list.
    assert process.stdout + process.stderr == "System check identified no issues (3 silenced).\n"
