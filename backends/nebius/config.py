"""The `nebius` entry of the server's configuration."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from backends.key_files import LARGEST_KEY_BYTES, read_key_file
from backends.protocol import BackendConfig
from backends.types import BackendType
from dstackd.core.errors import Refused
from dstackd.core.specs.base import Spec

Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1, max_length=100)]


class ServiceAccountCreds(Spec):
    type: Literal["service_account"] = "service_account"
    filename: str | None = None  # A credentials file, which gives the two ids and the key.
    service_account_id: Name | None = None
    public_key_id: Name | None = None
    private_key_file: str | None = None
    private_key_content: str | None = Field(None, repr=False, max_length=LARGEST_KEY_BYTES)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        has_key = self.private_key_file or self.private_key_content
        if not self.filename and not (self.service_account_id and self.public_key_id and has_key):
            raise ValueError(
                "Give `filename`, or else `service_account_id`, `public_key_id` and one of "
                "`private_key_file` and `private_key_content`"
            )
        return self


class NebiusConfig(BackendConfig):
    type: Literal[BackendType.NEBIUS] = BackendType.NEBIUS
    creds: ServiceAccountCreds
    regions: list[Name] | None = None
    projects: list[Name] | None = None
    fabrics: list[Name] | None = None
    tags: dict[str, str] | None = None

    @field_validator("regions", "projects")
    @classmethod
    def _check_names(cls, names: list[str] | None) -> list[str] | None:
        if names == []:
            raise ValueError("It is empty. Name one, or remove the field")
        return names and list(dict.fromkeys(names))

    def with_files_read(self, folder: Path) -> Self:
        creds = self.creds
        if creds.filename:
            creds = _from_credentials_file(
                creds.filename, read_key_file(folder, "creds.filename", creds.filename)
            )
        elif creds.private_key_file and not creds.private_key_content:
            content = read_key_file(folder, "creds.private_key_file", creds.private_key_file)
            creds = creds.model_copy(update={"private_key_content": content})
        return self.model_copy(update={"creds": creds})


def _from_credentials_file(filename: str, text: str) -> ServiceAccountCreds:
    try:
        subject = json.loads(text)["subject-credentials"]
        return ServiceAccountCreds(
            filename=filename,
            service_account_id=subject["sub"],
            public_key_id=subject["kid"],
            private_key_content=subject["private-key"],
        )
    except KeyError as error:
        flaw = f"it has no `{error.args[0]}`"
    except (ValueError, TypeError, RecursionError):
        flaw = (
            "it is a bare key, for `private_key_file`" if text.startswith("-----") else "it is not such JSON"
        )
    raise Refused(
        f"`creds.filename` ({filename}) is not what `nebius iam auth-public-key generate` writes: {flaw}."
    )
