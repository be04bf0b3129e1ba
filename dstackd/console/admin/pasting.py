"""From pasted YAML to a configuration. Where the client would read a file or a variable, nothing is read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from dstackd.core.errors import Refused
from dstackd.core.specs.env import EnvSentinel
from dstackd.core.specs.problems import describe_problems
from dstackd.core.text import as_sentences
from fleets.specs.fleet import FleetConfiguration
from fleets.specs.ssh import SshKey
from runs.probes.env_references import with_probes_filled
from runs.specs.base import BaseRunConfiguration
from runs.specs.files import AnyConfiguration, parse_configuration
from runs.specs.service import ServiceConfiguration

MAX_KEY_FILES = 20
MAX_PROBLEMS = 10


def read_pasted(text: str) -> AnyConfiguration:
    """Raises `Refused`, with a line for each problem."""
    try:
        configuration = parse_configuration(text.encode())
        if not (problems := list(_needs_of_the_client(configuration))):
            if isinstance(configuration, ServiceConfiguration):
                return with_probes_filled(configuration)
            return configuration
    except ValidationError as error:
        problems = [(problem["loc"], problem["msg"]) for problem in describe_problems(error)]
    root = yaml.compose(text.removeprefix("\ufeff"), Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    raise Refused("\n".join(_locate(root, path, message) for path, message in problems[:MAX_PROBLEMS]))


def key_files(configuration: AnyConfiguration) -> list[str]:
    """The paths in `identity_file` whose keys have to be asked for."""
    if not isinstance(configuration, FleetConfiguration):
        return []
    paths = list(
        dict.fromkeys(login["identity_file"] for login in _keyless(configuration.model_dump(mode="json")))
    )
    if len(paths) > MAX_KEY_FILES:
        raise Refused(f"`identity_file` names more than {MAX_KEY_FILES} keys. Use `dstack apply`.")
    return paths


def with_keys(configuration: FleetConfiguration, keys: Mapping[str, SshKey]) -> FleetConfiguration:
    fields = configuration.model_dump(mode="json")
    for login in _keyless(fields):
        login["ssh_key"] = keys[login["identity_file"]]
    return FleetConfiguration.model_validate(fields)


def logins_in(fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each part of a fleet's configuration that can have a key."""
    ssh = fields.get("ssh_config") or {"hosts": []}
    for login in (ssh, *(host for host in ssh["hosts"] if isinstance(host, dict))):
        yield from filter(None, [login, login.get("proxy_jump")])


def _keyless(fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for login in logins_in(fields):
        if login.get("identity_file") is not None and not (login["ssh_key"] or {}).get("private"):
            yield login


def _needs_of_the_client(configuration: AnyConfiguration) -> Iterator[tuple[Sequence[str | int], str]]:
    if isinstance(configuration, BaseRunConfiguration):
        for name in filter(configuration.uses, ("repos", "files")):
            yield [name], "Only the client can upload code. Use `dstack apply`, or fetch it in `commands`"
    for name, value in getattr(configuration, "env", {}).items():
        if isinstance(value, EnvSentinel):
            yield (
                ["env", name],
                f"It has no value. Write `{name}=value`, or `{name}=${{{{ secrets.{name} }}}}`",
            )


def _locate(node: yaml.Node | None, path: Sequence[str | int], message: str) -> str:
    """The line is that of the deepest part of the path that is written out. A shorthand hides the rest."""
    line = None
    for part in path:
        if (found := _child(node, part)) is None:
            break
        line, node = found[0].start_mark.line + 1, found[1]
    field = f"`{'.'.join(map(str, path))}`: " if path else ""
    return (f"Line {line}, " if line else "") + field + as_sentences(message)


def _child(node: yaml.Node | None, part: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    """Its key and its value."""
    if isinstance(node, yaml.MappingNode):
        return next(((key, value) for key, value in reversed(node.value) if key.value == str(part)), None)
    if isinstance(node, yaml.SequenceNode):
        return next(((item, item) for at, item in enumerate(node.value) if part in (at, item.value)), None)
    return None
