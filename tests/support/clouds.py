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
STAND_INS = {
    "aws": "tests.standins.clouds.aws:AwsCloud",
    "gcp": "tests.standins.clouds.gcp:GcpCloud",
    "nebius": "tests.standins.clouds.nebius:NebiusCloud",
    "runpod": "tests.standins.clouds.runpod:RunpodCloud",
    "vastai": "tests.standins.clouds.vastai:VastCloud",
    "kubernetes": "tests.standins.clouds.kubernetes:KubernetesCloud",
}
# Who has what. The contract checks the lines that a backend's class answers too.
HAS = {
    "zones": "aws gcp",
    "spot": "aws gcp nebius vastai",
    "tags": "aws gcp nebius kubernetes",
    "instance_types": "aws gcp nebius runpod kubernetes",  # Else a type is one offer, which no machine names.
    "known_regions": "aws gcp nebius runpod kubernetes",  # So that one which does not exist is refused.
    "idempotency_key": "aws gcp nebius kubernetes",
    "lasting_key": "aws gcp",  # It holds even after the machine's end.
    "late_shortages": "aws gcp nebius kubernetes",  # A launch that was accepted may still find no capacity.
    "containers": "runpod vastai kubernetes",
    "pull_errors": "runpod vastai kubernetes",  # The provider tells of an image that cannot be pulled.
    "attached_volumes": "aws gcp",
    "mounted_volumes": "runpod kubernetes",
    "placement_groups": "aws gcp nebius",
    "compute_groups": "runpod",
    "reservations": "aws gcp",
    "gateways": "aws gcp",
}


def on_clouds(*kinds):
    return pytest.mark.parametrize("cloud", kinds, indirect=True)


def on_clouds_with(feature):
    return on_clouds(*HAS[feature].split())


def on_clouds_without(feature):
    return on_clouds(*(kind for kind in STAND_INS if kind not in HAS[feature].split()))


def has(cloud, feature):
    return cloud.TYPE in HAS[feature].split()


on_every_backend = on_clouds(*STAND_INS)
on_every_cloud = on_clouds("aws", "gcp")  # The two that have all that fleets, volumes and gateways use.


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
