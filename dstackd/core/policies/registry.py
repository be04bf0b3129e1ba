"""Which policies are in use. A server with none looks at no entry point."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points

from django.conf import settings

from dstackd.core.errors import CannotStart, Refused
from dstackd.core.policies.interface import Policy
from dstackd.core.text import quoted

ENTRY_POINT_GROUP = "dstackd.policies"
REST_PLUGIN = "rest_plugin"  # dstack's name for it.


def policies_in_use() -> dict[str, Policy]:
    """By name, in order. Raises `CannotStart` unless all can be loaded: none is ever passed over."""
    return {name: _service_policy() if name == REST_PLUGIN else _load(name) for name in _names_in_use()}


def require_in_use(names: Iterable[str]) -> None:
    """For `plugins:` in dstack's config.yml. Only `up` reads that, and every web process needs the list."""
    if missing := [name for name in names if name not in _names_in_use()]:
        ways_out = ["set DSTACKD_PLUGIN_URL for the plugin service"] * (REST_PLUGIN in missing)
        ways_out += ["name Python plugins in DSTACKD_PLUGINS"] * (set(missing) != {REST_PLUGIN})
        raise Refused(
            f"`plugins` lists {quoted(missing)}, which this server would not enforce. "
            f"Either {' and '.join(ways_out)}, or remove them from the file."
        )


def _names_in_use() -> list[str]:
    return list(dict.fromkeys([*settings.PLUGINS, *([REST_PLUGIN] if settings.PLUGIN_URL else [])]))


def _service_policy() -> Policy:
    from dstackd.core.policies.rest import PluginService

    if not settings.PLUGIN_URL:
        raise CannotStart(f"DSTACKD_PLUGINS names '{REST_PLUGIN}'. Set DSTACKD_PLUGIN_URL to its service.")
    try:
        return PluginService(settings.PLUGIN_URL)
    except ValueError as error:
        raise CannotStart(f"DSTACKD_PLUGIN_URL {error}.") from None


@cache
def _load(name: str) -> Policy:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        is_for_dstack = name in entry_points(group="dstack.plugins").names
        cause = "is written for dstack's server" if is_for_dstack else "is not installed"
        raise CannotStart(
            f"DSTACKD_PLUGINS names '{name}', which {cause}. The entry points in '{ENTRY_POINT_GROUP}' are: "
            f"{quoted(sorted(installed.names)) or 'none'}."
        )
    try:
        policy: Policy = installed[name].load()
    except (Exception, SystemExit) as error:  # noqa: BLE001  # Another package's import may do anything.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise CannotStart(f"The plugin '{name}' cannot be loaded. {cause}") from None
    if isinstance(policy, type) or not callable(policy):
        raise CannotStart(f"The entry point of plugin '{name}' must name a function that takes a proposal.")
    return policy
