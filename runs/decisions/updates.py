"""What may change in a run while it is active."""

from pydantic import BaseModel

from runs.specs.run import RunSpec

_ALWAYS = {"configuration_path", "priority"}
_SCALING = {"replicas", "groups", "scaling"}
_CODE = {"repo_data", "repo_code_hash", "file_archives", "files", "single_branch"}
_CONTAINER = {"image", "docker", "python", "nvcc", "user", "privileged", "volumes", "resources"}
_PROCESS = {"entrypoint", "shell", "commands", "env", "working_dir", "port", "probes"}
_UPDATABLE = {
    "task": _ALWAYS,
    "dev-environment": _ALWAYS | {"inactivity_duration"},
    "service": _ALWAYS | _SCALING | _CODE | _CONTAINER | _PROCESS,
}


def changed_fields(old: RunSpec, new: RunSpec) -> list[str]:
    """The fields that differ, with those of the configuration by their own names."""
    if old.configuration.type != new.configuration.type:
        return ["type"]
    outer = [name for name in _differences(old, new) if name != "configuration"]
    return outer + _differences(old.configuration, new.configuration)


def frozen_changes(old: RunSpec, new: RunSpec) -> list[str]:
    """The changed fields that rule out an update in place."""
    return [name for name in changed_fields(old, new) if name not in _UPDATABLE[old.configuration.type]]


def changes_to_what_runs(old: RunSpec, new: RunSpec) -> list[str]:
    """The changed fields that say more than how many replicas run, and how soon. Groups have commands."""
    return [name for name in changed_fields(old, new) if name not in _ALWAYS | _SCALING - {"groups"}]


def _differences(old: BaseModel, new: BaseModel) -> list[str]:
    new_values = new.model_dump(mode="json")
    return [name for name, value in old.model_dump(mode="json").items() if value != new_values[name]]
