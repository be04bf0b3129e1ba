"""The real dstack clients, each in its own virtual environment."""

from pathlib import Path

CLIENT_VERSIONS = ("0.22.5", "0.20.7")
REPOSITORY = Path(__file__).parents[2]


def client_python(version):
    python = REPOSITORY / ".clients" / version / "bin" / "python"
    assert python.exists(), f"dstack {version} is not installed. Run `make clients`."
    return python
