"""Which image a machine boots."""

from dataclasses import dataclass
from typing import Any

from backends.errors import Fatal
from backends.gcp.config import OsImage, OsImages
from backends.gcp.names import path_of
from backends.gcp.project import Project
from backends.resources import CpuArch

# The guest agent and cloud-init look after `ubuntu`. Nothing but the boot script knows this user.
USER = "dstackd"
# Projects and families, by the key in `os_images` that replaces them.
PUBLIC = {
    ("cpu", CpuArch.X86): ("ubuntu-os-cloud", "ubuntu-2404-lts-amd64"),
    ("cpu", CpuArch.ARM): ("ubuntu-os-cloud", "ubuntu-2404-lts-arm64"),
    ("nvidia", CpuArch.X86): ("deeplearning-platform-release", "common-cu129-ubuntu-2404-nvidia-580"),
    ("nvidia", CpuArch.ARM): (
        "ubuntu-os-accelerator-images",
        "ubuntu-accelerator-2404-arm64-with-nvidia-580",
    ),
}
KINDS = tuple(OsImages.model_fields)
_ARCHS = {"X86_64": CpuArch.X86, "ARM64": CpuArch.ARM}


@dataclass(frozen=True)
class Image:
    path: str
    user: str
    size_gb: int
    arch: CpuArch | None
    has_gvnic: bool


def image_for(project: Project, kind: str, arch: CpuArch) -> Image:
    image = own_image(project, kind) or public_image(project, kind, arch)
    if image.arch not in (None, arch):
        raise Fatal(f"The image of `os_images.{kind}` is for {image.arch}, and this machine is {arch}.")
    return image


def own_image(project: Project, kind: str) -> Image | None:
    wanted: OsImage | None = getattr(project.config.os_images, kind, None)
    if wanted is None:
        return None
    owner = project.id if wanted.owner == "self" else wanted.owner

    def fetch() -> Image:
        found = project.api.get("Images", project=owner, image=wanted.name)
        if found is None:
            found = project.api.get("Images", "get_from_family", project=owner, family=wanted.name)
        if found is None:
            raise Fatal(f"The project {owner} has no image or family {wanted.name}. Fix `os_images.{kind}`.")
        if found.deprecated.state in ("OBSOLETE", "DELETED"):
            raise Fatal(f"The image {wanted.name} has been retired. Name another in `os_images.{kind}`.")
        return _read(found, wanted.user)

    return project.memo.get(("image", kind), fetch)


def public_image(project: Project, kind: str, arch: CpuArch) -> Image:
    owner, family = PUBLIC[kind, arch]

    def fetch() -> Image:
        found = project.api.get("Images", "get_from_family", project=owner, family=family)
        if found is None:
            raise Fatal(
                f"Google has retired the image family {family} of {owner}. "
                f"Name a current one in `os_images.{kind}`."
            )
        return _read(found, USER)

    return project.memo.get(("image", kind, arch), fetch)


def _read(image: Any, user: str) -> Image:
    has_gvnic = any(feature.type_ == "GVNIC" for feature in image.guest_os_features)
    return Image(
        path_of(image.self_link), user, image.disk_size_gb, _ARCHS.get(image.architecture), has_gvnic
    )
