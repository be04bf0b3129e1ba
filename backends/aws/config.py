"""The `aws` entry of the server's configuration."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from backends.api_keys import Key
from backends.protocol import BackendConfig
from backends.types import BackendType
from dstackd.core.specs.base import Spec

REGION_NAME = re.compile(r"[a-z]{2,4}(-[a-z]{2,20}){1,2}-[0-9]{1,2}")


def _to_region(name: str) -> str:
    if not REGION_NAME.fullmatch(region := name.strip().lower()):
        raise ValueError(f"{name[:40]!r} is not the name of an AWS region. Write one such as `us-east-1`")
    return region


Region = Annotated[str, AfterValidator(_to_region)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=255)]


class DefaultCreds(Spec):
    type: Literal["default"]


class AccessKeyCreds(Spec):
    type: Literal["access_key"]
    access_key: Key = Field(repr=False)
    secret_key: Key = Field(repr=False)


class OsImage(Spec):
    name: Name
    owner: str = Field(default="self", pattern=r"^([0-9]{12}|self)$")
    user: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]{0,31}$")


class OsImages(Spec):
    cpu: OsImage | None = None
    nvidia: OsImage | None = None


class AwsConfig(BackendConfig):
    type: Literal[BackendType.AWS] = BackendType.AWS
    regions: list[Region] | None = None
    creds: DefaultCreds | AccessKeyCreds = Field(discriminator="type")
    vpc_name: Name | None = None
    vpc_ids: dict[Region, Name] | None = None
    default_vpcs: bool | None = None
    public_ips: bool | None = None
    iam_instance_profile: Name | None = None
    tags: dict[str, str] | None = None
    os_images: OsImages | None = None
    experimental_instance_types: list[Name] | None = Field(default=None, max_length=100)

    @property
    def uses_server_identity(self) -> bool:
        return isinstance(self.creds, DefaultCreds)

    @property
    def has_public_ips(self) -> bool:
        return self.public_ips is not False

    @property
    def named_regions(self) -> list[str]:
        """Those that somebody has asked for, so that trouble in one is an error."""
        return self.regions or list(self.vpc_ids or ())

    @model_validator(mode="after")
    def _check_fields_together(self) -> Self:
        if self.regions == []:
            raise ValueError("`regions` is empty. Name a region, or remove the field")
        if self.vpc_name and self.vpc_ids:
            raise ValueError("`vpc_name` cannot be used with `vpc_ids`. Remove one of them")
        if self.default_vpcs is False and not (self.vpc_name or self.vpc_ids):
            raise ValueError("`default_vpcs: false` leaves no VPC to use. Add `vpc_name` or `vpc_ids`")
        if self.os_images and not (self.os_images.cpu or self.os_images.nvidia):
            raise ValueError("`os_images` names no image. Add `cpu` or `nvidia`, or remove the field")
        return self
