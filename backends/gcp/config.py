"""The `gcp` entry of the server's configuration."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from backends.gcp.names import NAME, PROJECT
from backends.key_files import LARGEST_KEY_BYTES, read_key_file
from backends.protocol import BackendConfig
from backends.types import BackendType
from dstackd.core.specs.base import Spec


def _lower_case_like(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text.lower()):
            raise ValueError(f"'{text[:80]}' cannot be {what}")
        return text.lower()

    return AfterValidator(check)


Name = Annotated[str, _lower_case_like(NAME, "a name in GCP. Use at most 63 letters, digits and '-'")]
ProjectId = Annotated[str, _lower_case_like(PROJECT, "a project's id. Use the id, not the display name")]
Email = Annotated[str, _lower_case_like(r"default|[^@\s/]+@[^@\s/]+", "a service account. Use its email")]


class DefaultCreds(Spec):
    type: Literal["default"]


class ServiceAccountCreds(Spec):
    type: Literal["service_account"]
    filename: str | None = None
    data: str | None = Field(None, repr=False, max_length=LARGEST_KEY_BYTES)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.filename and not self.data:
            raise ValueError("Give the service account's key, as `filename` or as `data`")
        return self


class OsImage(Spec):
    name: Name  # Of an image, or else of a family.
    user: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]{0,31}$")
    owner: ProjectId = "self"


class OsImages(Spec):
    cpu: OsImage | None = None
    nvidia: OsImage | None = None


class GcpConfig(BackendConfig):
    type: Literal[BackendType.GCP] = BackendType.GCP
    project_id: ProjectId
    creds: DefaultCreds | ServiceAccountCreds = Field(discriminator="type")
    vpc_name: Name | None = None
    vpc_project_id: ProjectId | None = None
    subnetworks: dict[Name, Name] | None = None  # By region.
    extra_vpcs: list[Name] | None = None
    roce_vpcs: list[Name] | None = Field(None, max_length=1)
    public_ips: bool | None = None
    nat_check: bool | None = None
    vm_service_account: Email | None = None
    tags: dict[str, str] | None = None
    os_images: OsImages | None = None
    preview_features: list[Literal["g4"]] | None = None  # G4 has left preview, and is always offered.
    tpu: bool | None = None

    @field_validator("regions")
    @classmethod
    def _lower_regions(cls, regions: list[str] | None) -> list[str] | None:
        if regions == []:
            raise ValueError("It is empty. Name a region, or remove the field")
        return regions and list(dict.fromkeys(region.lower() for region in regions))

    @field_validator("tpu")
    @classmethod
    def _refuse_tpus(cls, tpu: bool | None) -> bool | None:
        if tpu:
            raise ValueError("This server cannot launch TPUs. Remove `tpu`")
        return tpu

    @model_validator(mode="after")
    def _check_subnetworks(self) -> Self:
        if self.regions is not None and (strays := sorted(set(self.subnetworks or ()) - set(self.regions))):
            raise ValueError(f"`subnetworks` names {', '.join(strays)}, which `regions` lacks. Add it there")
        return self

    @property
    def uses_server_identity(self) -> bool:
        return isinstance(self.creds, DefaultCreds)

    @property
    def has_public_ips(self) -> bool:
        return self.public_ips is not False

    @property
    def needs_nat(self) -> bool:
        return self.checks_nat and not self.has_public_ips

    @property
    def checks_nat(self) -> bool:
        """A shared VPC's way out is its owner's business, so it is checked only on request."""
        return self.vpc_project_id is None if self.nat_check is None else self.nat_check

    @property
    def vpc(self) -> str:
        return self.vpc_name or "default"

    @property
    def vpc_project(self) -> str:
        return self.vpc_project_id or self.project_id

    def with_files_read(self, folder: Path) -> Self:
        creds = self.creds
        if isinstance(creds, DefaultCreds) or creds.data or not creds.filename:
            return self
        creds = creds.model_copy(update={"data": read_key_file(folder, "creds.filename", creds.filename)})
        return self.model_copy(update={"creds": creds})
