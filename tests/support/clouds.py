"""Stand-in clouds, and accounts at them, for tests inside pytest's own process."""

import io
import zipfile
from pkgutil import resolve_name

import pytest

from backends.models import Account
from dstackd.command.first_run import ensure_installation

CATALOGUE_HEADER = (
    "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor,flags,"
    "cpu_arch,provider_data"
)
STAND_INS = {"aws": "tests.standins.clouds.aws:AwsCloud", "gcp": "tests.standins.clouds.gcp:GcpCloud"}

on_every_cloud = pytest.mark.parametrize("cloud", STAND_INS, indirect=True)


def new_cloud(kind, **options):
    return resolve_name(STAND_INS[kind])(**options)


def publish_catalogue(folder, provider, lines, version="20260101-1"):
    """Add a version to a folder in the public catalogue's layout."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as entries:
        entries.writestr(f"{provider}.csv", "\n".join([CATALOGUE_HEADER, *lines, ""]))
    (folder / provider / version).mkdir(parents=True, exist_ok=True)
    (folder / provider / version / "catalog.zip").write_bytes(archive.getvalue())
    (folder / provider / "version").write_text(f"{version}\n")


def connect(api, cloud, **fields):
    """Give the API's project this backend, and return its `Account`."""
    ensure_installation()
    api.post("backends/create", cloud.config | fields)
    return Account.objects.existing().get(project__name=api.project, name=cloud.TYPE)
