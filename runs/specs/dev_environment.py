import re
from typing import Literal, Self

from pydantic import model_validator

from dstackd.core.specs.durations import OffByDefaultDuration
from dstackd.core.specs.unions import problem_at
from runs.specs.base import IMAGE_CHOICES, BaseRunConfiguration, PortMapping

_WINDSURF_VERSION = re.compile(r".+@[0-9a-f]+")


class DevEnvironmentConfiguration(BaseRunConfiguration):
    EXCLUSIVE = IMAGE_CHOICES | {"dstack": ("inactivity_duration",)}

    type: Literal["dev-environment"] = "dev-environment"
    ide: Literal["vscode", "cursor", "windsurf", "zed"] | None = None
    version: str | None = None
    init: list[str] = []
    ports: list[PortMapping] = []
    inactivity_duration: OffByDefaultDuration = None

    @model_validator(mode="after")
    def _check_entrypoint(self) -> Self:
        if self.entrypoint is not None:
            raise problem_at("entrypoint", "A dev environment has no entrypoint. Put commands in `init`")
        return self

    @model_validator(mode="after")
    def _check_version(self) -> Self:
        if self.version and self.ide is None:
            raise problem_at("version", "This is the version of an IDE. Set `ide`, or remove it")
        if self.version and self.ide == "windsurf" and not _WINDSURF_VERSION.fullmatch(self.version):
            raise problem_at(
                "version", "Write Windsurf's as `version@commit`, with the commit in hexadecimal"
            )
        return self
