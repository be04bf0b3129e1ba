"""What tasks, services and dev environments have in common."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from backends.resources import DEFAULT_RESOURCES, ResourcesSpec
from dstackd.core.specs.base import ExclusiveSpec, ShorthandSpec, Spec
from dstackd.core.specs.env import Env
from dstackd.core.specs.scalars import Port, matching
from dstackd.core.specs.schemas import NUMBER, Shorthand, text_like
from fleets.specs.mounts import Mount
from fleets.specs.profile import ProfileParams
from runs.specs.code import FileMapping, RepoMapping

MAX_PRIORITY = 100
MAX_UNIX_ID = 2**32 - 1

# Each of these fields chooses the job's image in its own way.
IMAGE_CHOICES: dict[str, tuple[str, ...]] = {"image": ("python", "docker"), "docker": ("python", "nvcc")}


def _to_version_text(value: Any) -> Any:
    # YAML reads a bare 3.10 as the number 3.1.
    return {3.1: "3.10"}.get(value, str(value)) if isinstance(value, float) else value


PythonVersion = Annotated[
    Literal["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"],
    BeforeValidator(_to_version_text),
    Shorthand(NUMBER),
]


class RegistryAuth(Spec):
    username: str
    password: str = Field(repr=False)


class PortMapping(ShorthandSpec):
    """Shorthand: `8000`, `80:8000`, or `*:8000` for any free local port."""

    SHORTHAND = (NUMBER, text_like("8000", "80:8000", "*:8000"))

    local_port: Port | None = None
    container_port: Port

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            local, _, container = value.partition(":")
            return {"local_port": None if local == "*" else local, "container_port": container}
        if isinstance(value, bool):
            raise ValueError("Write a port as `8000`, or as `80:8000` with the local port first")
        return {"local_port": value, "container_port": value} if isinstance(value, str | int) else value


class UnixUser(Spec):
    """Has `uid` or `username`, and at most one of `gid` and `groupname`."""

    uid: int | None = None
    gid: int | None = None
    username: str | None = None
    groupname: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `user` or `user:group`, each a name or an id. Raises `ValueError`."""
        user, colon, group = text.partition(":")
        if not user or (colon and not group) or ":" in group:
            raise ValueError("Write `user` or `user:group`, each as a name or an id")
        uid, username = _to_id_or_name(user)
        gid, groupname = _to_id_or_name(group) if group else (None, None)
        return cls(uid=uid, gid=gid, username=username, groupname=groupname)

    def __str__(self) -> str:
        parts = (self.uid, self.username, self.gid, self.groupname)
        return ":".join(str(part) for part in parts if part is not None)


def _to_id_or_name(text: str) -> tuple[int | None, str | None]:
    try:
        number = int(text)
    except ValueError:
        return None, text
    if not 0 <= number <= MAX_UNIX_ID:
        raise ValueError(f"The id of a user or group must be between 0 and {MAX_UNIX_ID:,}")
    return number, None


def _check_user(text: str) -> str:
    UnixUser.parse(text)
    return text


class BaseRunConfiguration(ProfileParams, ExclusiveSpec):
    EXCLUSIVE = IMAGE_CHOICES

    type: str
    name: str | None = None
    priority: Annotated[int, Field(ge=0, le=MAX_PRIORITY)] | None = None
    resources: ResourcesSpec = DEFAULT_RESOURCES

    image: str | None = None
    registry_auth: RegistryAuth | None = None
    python: PythonVersion | None = None
    nvcc: bool | None = None
    docker: bool | None = None
    privileged: bool = False

    user: Annotated[str, AfterValidator(_check_user), Shorthand(NUMBER)] | None = None
    shell: Annotated[str, matching(r"sh|bash|/.*", "Use `sh`, `bash` or an absolute path")] | None = None
    entrypoint: str | None = None
    working_dir: str | None = None
    env: Env = Field(default_factory=dict, repr=False)
    dstack: bool = False

    volumes: list[Mount] = []
    repos: Annotated[list[RepoMapping], Field(max_length=1)] = []
    single_branch: bool | None = None
    files: list[FileMapping] = []

    # Both are deprecated, but the client still sends them. Only dev environments run `setup`.
    home_dir: str = "/root"
    setup: list[str] = []
