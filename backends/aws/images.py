"""Which image a machine boots."""

from dataclasses import dataclass
from typing import NamedTuple

from backends.aws.api import Api, where
from backends.aws.config import AwsConfig
from backends.aws.failures import Unusable
from backends.offers import Hardware
from backends.resources import CpuArch, GpuVendor

_CANONICAL = "099720109477"


class Source(NamedTuple):
    name: str  # May have `*` and `?`.
    owners: tuple[str, ...]  # Anybody can publish an image of any name.
    architecture: str
    user: str = "ubuntu"

    def __str__(self) -> str:
        return f"{self.architecture} image named '{self.name}' of the owner {' or '.join(self.owners)}"


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    user: str
    root_device: str
    root_gb: int


def ubuntu(architecture: str) -> Source:
    debian_name = {"x86_64": "amd64"}.get(architecture, architecture)
    name = f"ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{debian_name}-server-*"
    return Source(name, (_CANONICAL, "amazon"), architecture)


def _choose_source(config: AwsConfig, *, has_gpus: bool, architecture: str) -> Source | None:
    """Who names images of their own may not want any other, so a kind that they leave out has none."""
    if config.os_images:
        own = config.os_images.nvidia if has_gpus else config.os_images.cpu
        return Source(own.name, (own.owner,), architecture, own.user) if own else None
    if not has_gpus:
        return ubuntu(architecture)
    flavour = "ARM64 Base" if architecture == "arm64" else "Base"
    name = f"Deep Learning {flavour} OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *"
    return Source(name, ("amazon",), architecture)


def source_for(config: AwsConfig, hardware: Hardware) -> Source | None:
    if hardware.gpus and hardware.gpus[0].vendor is not GpuVendor.NVIDIA:
        return None
    architecture = "arm64" if hardware.arch is CpuArch.ARM else "x86_64"
    return _choose_source(config, has_gpus=bool(hardware.gpus), architecture=architecture)


def sources_of_kind(config: AwsConfig, *, has_gpus: bool) -> list[Source]:
    each = (_choose_source(config, has_gpus=has_gpus, architecture=it) for it in ("x86_64", "arm64"))
    return [source for source in each if source]


def find_image(api: Api, region: str, source: Source) -> Image | None:
    """The newest."""
    return api.memo.get(("image", region, source), lambda: _fetch(api, region, source))


def require_image(api: Api, region: str, source: Source) -> Image:
    if image := find_image(api, region, source):
        return image
    raise Unusable(f"{region} has no {source}. Name one that it has in `os_images`.")


def _fetch(api: Api, region: str, source: Source) -> Image | None:
    filters = where({"name": source.name, "architecture": source.architecture, "state": "available"})
    found = api.items(region, "ec2:DescribeImages", "Images", Owners=list(source.owners), Filters=filters)
    for image in sorted(found, key=lambda it: it["CreationDate"], reverse=True):
        for device in image.get("BlockDeviceMappings", ()):
            if device["DeviceName"] == image.get("RootDeviceName") and "Ebs" in device:
                size_gb = device["Ebs"]["VolumeSize"]
                return Image(image["ImageId"], image["Name"], source.user, device["DeviceName"], size_gb)
    return None
