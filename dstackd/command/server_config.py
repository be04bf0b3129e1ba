"""dstack's `server/config.yml`. It is only ever read, and what it leaves out is left alone."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.conf import settings
from pydantic import ConfigDict

from backends.actions import find_account, save_backend
from backends.configs import dump_config, parse_config, type_of
from backends.models import Account
from backends.protocol import BackendConfig, Json
from dstackd.command.given_files import naming_file, read_limited
from dstackd.core.actions.projects import create_project
from dstackd.core.documents import load_yaml
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.policies.registry import require_in_use
from dstackd.core.specs.base import Spec

logger = logging.getLogger(__name__)


class _Entry(Spec):
    model_config = ConfigDict(extra="allow")

    type: str


class _Project(Spec):
    name: str
    backends: list[_Entry] | None = None


class _File(Spec):
    model_config = ConfigDict(extra="allow")

    projects: list[_Project]
    plugins: list[str] | None = None
    default_permissions: dict[str, bool] | None = None


@dataclass(frozen=True)
class ServerConfig:
    path: Path
    projects: dict[str, dict[str, Json]]  # Each project's backends by type, not yet validated.
    remarks: list[str]  # On what has no effect.

    def backend_config(self, entry: Json) -> BackendConfig:
        """With the files that it names, from beside this one or, as in dstack, from the working folder."""
        config = parse_config(entry)
        try:
            return config.with_files_read(self.path.parent)
        except Refused:
            with suppress(Refused):
                return config.with_files_read(Path())
            raise


def read_server_config(path: Path) -> ServerConfig:
    """Refuses a file of the wrong shape. A wrong backend in it is found only when it is applied."""
    with naming_file(path):
        file = _File.model_validate(load_yaml(read_limited(path)))
        require_in_use(file.plugins or [])
    config = ServerConfig(path, {}, list(_remarks_on_sections(file)))
    for project in file.projects:
        entries = config.projects.setdefault(project.name, {})
        for entry in map(_Entry.model_dump, project.backends or []):
            if (kind := type_of(entry)) in entries:
                config.remarks.append(
                    f"Project {project.name!r} has backend {kind!r} twice. The last counts."
                )
            entries[kind] = entry
    return config


def apply_server_config(config: ServerConfig, owner: User) -> bool:
    """Apply all that can be applied, log the rest, and say whether every project and backend was."""
    for remark in config.remarks:
        logger.warning("%s: %s", config.path, remark)
    outcomes = [_apply_project(config, name, owner) for name in config.projects]
    return all(outcomes)


def _apply_project(config: ServerConfig, name: str, owner: User) -> bool:
    try:
        project = Project.objects.existing().filter(name=name).first()
        project = project or create_project(name, owner=owner, actor=None)
    except Refused as error:
        logger.error("%s: A project is left out. %s", config.path, error)
        return False
    is_whole, entries = True, config.projects[name]
    for kind, entry in entries.items():
        try:
            outcome = _apply_backend(project, config.backend_config(entry))
            logger.info("%s: Backend %r of project %r is %s.", config.path, kind, name, outcome)
        except Refused as error:
            logger.error("%s: Backend %r of project %r is not applied. %s", config.path, kind, name, error)
            is_whole = False
        except Exception:  # Another package's backend may do anything.
            logger.exception("%s: Backend %r of project %r crashed.", config.path, kind, name)
            is_whole = False
    for account in Account.objects.existing().filter(project=project).exclude(name__in=entries):
        logger.warning(
            "%s: Backend %r of project %r is not in the file, and stays. The admin or the API deletes it.",
            *(config.path, account.name, name),
        )
    return is_whole


def _apply_backend(project: Project, config: BackendConfig) -> str:
    stored = find_account(project, config.type)
    if stored is not None and stored.config == json.loads(dump_config(config)):
        return "unchanged"
    save_backend(project, config, stored, actor=None)
    return "created" if stored is None else "updated"


def _remarks_on_sections(file: _File) -> Iterator[str]:
    for name, section in (file.model_extra or {}).items():
        if not _is_empty(section):
            instead = " dstackd encrypts with DSTACKD_SECRET_KEY." if name == "encryption" else ""
            yield f"The section `{name}` has no effect.{instead}"
    in_force = {
        "allow_non_admins_create_projects": (True, "Every user may create projects."),
        "allow_non_admins_manage_ssh_fleets": (True, "Every member may manage SSH fleets."),
        "allow_managers_manage_secrets": (
            settings.MANAGERS_MANAGE_SECRETS,
            "DSTACKD_MANAGERS_MANAGE_SECRETS decides that.",
        ),
    }
    for name, wanted in (file.default_permissions or {}).items():
        actual, instead = in_force.get(name, (None, ""))
        if wanted != actual:
            yield f"`default_permissions.{name}` has no effect. {instead}".rstrip()


def _is_empty(section: Any) -> bool:
    """dstack writes `encryption: {keys: []}` into each new file."""
    return all(map(_is_empty, section.values())) if isinstance(section, dict) else not section
