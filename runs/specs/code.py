"""The code and files that a run brings with it."""

import re
from enum import StrEnum
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, Field, model_validator

from dstackd.core.specs.base import ExclusiveSpec, ShorthandSpec, Spec
from dstackd.core.specs.scalars import matching
from dstackd.core.specs.schemas import text_like
from dstackd.core.specs.unions import tagged

# A colon sets off the path in the job, unless it follows a Windows drive, a URL's scheme or `user@host`.
_LOCAL_PATH = r"(?P<local_path>(?:[A-Za-z]:(?=[\\/]))?[^:]*)"
_URL = r"(?P<url>[^:@]*@[^:]*:[^:]*|[^:]*://[^:]*)"
_JOB_PATH = r"(?::(?P<path>[^:]*))?"
_FILE_SHORTHAND = re.compile(_LOCAL_PATH + _JOB_PATH)
_REPO_SHORTHAND = re.compile(f"(?:{_URL}|{_LOCAL_PATH}){_JOB_PATH}")


def _split(text: str, shorthand: re.Pattern[str]) -> dict[str, str]:
    match = shorthand.fullmatch(text)
    if match is None:
        raise ValueError("There are too many colons. Write `source` or `source:path`, or use the long form")
    return {field: part for field, part in match.groupdict().items() if part is not None}


def _check_unix_path(path: str) -> str:
    if PureWindowsPath(path).is_absolute():
        raise ValueError("Jobs run on Linux, so a Windows path cannot be used. Add a path in the job")
    return path


class ExistingRepoAction(StrEnum):
    ERROR = "error"
    SKIP = "skip"


class RepoMapping(ShorthandSpec, ExclusiveSpec):
    """An entry of `repos`. Shorthand: a local path or a URL, then optionally `:path`."""

    EXCLUSIVE = {"local_path": ("url",)}
    SHORTHAND = (text_like(".", "https://example.com/repo.git:~/repo"),)

    local_path: str | None = None
    url: str | None = None
    branch: str | None = None
    hash: str | None = None
    path: Annotated[str, matching(r"(?s)(?!~[^/]).*", "`~user` is not supported. Use `~` or a full path")] = (
        "."
    )
    if_exists: ExistingRepoAction = ExistingRepoAction.ERROR

    @classmethod
    def expand(cls, value: Any) -> Any:
        return _split(value, _REPO_SHORTHAND) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.local_path and not self.url:
            raise ValueError("The repo has no source. Set `local_path` or `url`")
        return self


class FileMapping(ShorthandSpec):
    """An entry of `files`. Shorthand: `local_path:path`, or one path for both."""

    SHORTHAND = (text_like("data", "data:/srv/data"),)

    local_path: str
    path: Annotated[str, AfterValidator(_check_unix_path)]

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        fields = _split(value, _FILE_SHORTHAND)
        return {"path": fields["local_path"]} | fields


class FileArchiveMapping(Spec):
    """An entry of `files` once the client has uploaded it."""

    id: UUID
    path: str


class RemoteRepoInfo(Spec):
    repo_type: Literal["remote"] = "remote"
    repo_name: str


class RemoteRepoData(RemoteRepoInfo):
    repo_branch: str | None = None
    repo_hash: str | None = None
    repo_config_name: str | None = None
    repo_config_email: str | None = None


class LocalRepoData(Spec):
    repo_type: Literal["local"] = "local"
    repo_dir: str


class VirtualRepoData(Spec):
    """No repo, or files that the Python API put together."""

    repo_type: Literal["virtual"] = "virtual"


# What a project knows of a repo, and what a run does. They differ only in a remote repo's revision.
RepoInfo = Annotated[
    RemoteRepoInfo | LocalRepoData | VirtualRepoData,
    tagged("repo_type", {"remote": RemoteRepoInfo, "local": LocalRepoData, "virtual": VirtualRepoData}),
]
RepoData = Annotated[
    RemoteRepoData | LocalRepoData | VirtualRepoData,
    tagged("repo_type", {"remote": RemoteRepoData, "local": LocalRepoData, "virtual": VirtualRepoData}),
]


class RepoCreds(Spec):
    clone_url: str = Field(repr=False)  # It may hold a password.
    private_key: str | None = Field(default=None, repr=False)
    oauth_token: str | None = Field(default=None, repr=False)
