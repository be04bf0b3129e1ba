"""Run specs as older clients can read them. One that a client cannot read breaks its whole `dstack ps`."""

from collections.abc import Callable
from typing import Any, TypeGuard

from backends.types import BackendType

Fields = dict[str, Any]

CURRENT_VERSION = (0, 22, 5)

_BACKENDS_SINCE_0_20_7 = {
    BackendType.CRUSOE,
    BackendType.DAYTONA,
    BackendType.JARVISLABS,
    BackendType.LIUM,
    BackendType.SEEWEB,
    BackendType.SLURM,
}


def is_older(client_version: tuple[int, ...] | None) -> TypeGuard[tuple[int, ...]]:
    return client_version is not None and client_version < CURRENT_VERSION


def patch_run_spec(spec: Fields, client_version: tuple[int, ...] | None) -> Fields:
    """Return a dumped `RunSpec` as that client needs it. The result may share parts with `spec`, or be it."""
    if not is_older(client_version):
        return spec
    patched = dict(spec)
    for part in ("configuration", "profile"):
        for fixed_in, kind, patch in _PATCHES:
            fields = patched.get(part)
            if fields and client_version < fixed_in and kind in (None, fields.get("type")):
                patched[part] = fields | patch(fields)
    return patched


def _reference_as_text(reference: Any) -> Any:
    if not isinstance(reference, dict):
        return reference
    return "/".join(filter(None, (reference["project"], reference["name"])))


def _fill_in_nodes(task: Fields) -> Fields:
    return {} if task["groups"] else {"nodes": task["nodes"] or 1}


def _list_groups_under_replicas(service: Fields) -> Fields:
    if not service["groups"]:
        return {}
    groups = [
        {"count" if key == "replicas" else key: item for key, item in group.items()}
        for group in service["groups"]
    ]
    return {"replicas": groups, "groups": None}


def _name_gateway_in_text(service: Fields) -> Fields:
    return {"gateway": _reference_as_text(service["gateway"])}


def _name_fleets_in_text(profile: Fields) -> Fields:
    return {"fleets": profile["fleets"] and [_reference_as_text(fleet) for fleet in profile["fleets"]]}


def _decide_https(service: Fields) -> Fields:
    return {"https": service["https"] is not False}


def _fill_in_probes(service: Fields) -> Fields:
    return {"probes": service["probes"] or []}


# The rest stand in for what a colleague's newer client can say, and 0.20.7 cannot. They lose detail.


def _flatten_node_groups(task: Fields) -> Fields:
    groups = task["groups"]
    if not groups:
        return {}
    return {
        "groups": None,
        "nodes": sum(group["nodes"] for group in groups),
        "commands": groups[0]["commands"],
    }


def _simplify_replica_groups(service: Fields) -> Fields:
    if not isinstance(service["replicas"], list):
        return {}
    groups = [_stand_in_for_image(group) for group in service["replicas"]]
    # Beside groups, 0.20.7 takes only its own default resources, which differ from today's in `gpu`.
    return {"replicas": groups, "resources": {}}


def _stand_in_for_image(group: Fields) -> Fields:
    if group["image"] and not group["commands"]:
        return group | {"commands": [f"# The command of {group['image']}"]}
    return group


def _name_a_known_ide(dev_environment: Fields) -> Fields:
    return {"ide": "vscode"} if dev_environment["ide"] in (None, "zed") else {}


def _drop_unknown_values(fields: Fields) -> Fields:
    changes: Fields = {"python": None} if fields.get("python") in ("3.14", "3.15") else {}
    if fields["backends"]:
        changes["backends"] = [name for name in fields["backends"] if name not in _BACKENDS_SINCE_0_20_7]
    return changes


# In order: the first version that does without the patch; the type of configuration that it is for (None for
# all of them, and for the profile); and a function that returns the fields to replace.
_PATCHES: tuple[tuple[tuple[int, ...], str | None, Callable[[Fields], Fields]], ...] = (
    (CURRENT_VERSION, "task", _fill_in_nodes),
    ((0, 21, 3), "service", _list_groups_under_replicas),
    ((0, 20, 20), "service", _name_gateway_in_text),
    ((0, 20, 14), None, _name_fleets_in_text),
    ((0, 20, 12), "service", _decide_https),
    ((0, 20, 8), "service", _fill_in_probes),
    ((0, 20, 8), "task", _flatten_node_groups),
    ((0, 20, 8), "service", _simplify_replica_groups),
    ((0, 20, 8), "dev-environment", _name_a_known_ide),
    ((0, 20, 8), None, _drop_unknown_values),
)
