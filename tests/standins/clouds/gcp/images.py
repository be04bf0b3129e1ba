from tests.standins.clouds.gcp.wire import ROOT, not_found

# The project, the family, the size in GB and the architecture.
PUBLIC_IMAGES = [
    ("ubuntu-os-cloud", "ubuntu-2404-lts-amd64", 10, "X86_64"),
    ("ubuntu-os-cloud", "ubuntu-2404-lts-arm64", 10, "ARM64"),
    ("deeplearning-platform-release", "common-cu129-ubuntu-2404-nvidia-580", 50, "X86_64"),
]


class Images:
    """A part of `GcpCloud`."""

    def add_image(self, project, family, size_gb=10, architecture="X86_64", **fields):
        """Its name is the family's, with `-v1`."""
        path = f"projects/{project}/global/images/{family}-v1"
        self.images[path] = {
            "name": f"{family}-v1",
            "family": family,
            "selfLink": ROOT + path,
            "diskSizeGb": str(size_gb),
            "architecture": architecture,
            "guestOsFeatures": [{"type": "GVNIC"}],
            **fields,
        }
        return path

    def image_at(self, path):
        if path not in self.images:
            raise not_found(path)
        return self.images[path]

    def images_get(self, call):
        return self.image_at(f"{self.scope_of(call)}/images/{call.place['image']}")

    def images_get_from_family(self, call):
        scope, family = self.scope_of(call), call.place["family"]
        for path, image in self.images.items():
            if path.startswith(scope) and image["family"] == family and "deprecated" not in image:
                return image
        raise not_found(f"{scope}/images/family/{family}")
