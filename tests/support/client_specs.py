"""Asks a real dstack client how it reads specs. `ask_client` runs this file in the client's interpreter."""

import json
import subprocess
import sys
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

SPEC_MODULES = {"RunSpec": "runs", "FleetSpec": "fleets", "VolumeSpec": "volumes", "GatewaySpec": "gateways"}


def spec_name_for(configuration_type):
    name = f"{configuration_type.title()}Spec"
    return name if name in SPEC_MODULES else "RunSpec"


def ask_client(python, question, arguments):
    """Return `question(argument)` for each argument, or `{"refused": why}` where the client raises."""
    request = json.dumps([question.__name__, arguments])
    # Isolated, so that this folder's modules cannot shadow the client's.
    process = subprocess.run([python, "-I", __file__], input=request, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def send_file(path):
    """The spec that the client would send for a file."""
    import yaml
    from dstack._internal.core.models.configurations import parse_apply_configuration

    configuration = parse_apply_configuration(yaml.safe_load(Path(path).read_bytes()))
    model = _client_model(spec_name_for(configuration.type))
    profile = {"profile": {"name": "default"}} if model.__name__.startswith(("Run", "Fleet")) else {}
    return _dump(model(configuration=configuration, **profile))


def read_reply(spec):
    """What the client makes of a spec in a reply."""
    model = _client_model(spec_name_for(spec["configuration"]["type"]))
    if hasattr(model, "model_validate"):
        return _dump(model.model_validate(spec))
    return _dump(model.__response__.parse_obj(spec))


def list_client_vocabulary(spec_name):
    return list_vocabulary(_client_model(spec_name))


def list_vocabulary(annotation, path=""):
    """Every path that a dump can have, and every fixed value at a path. Needs pydantic 2."""
    if fields := getattr(annotation, "model_fields", None):
        if "root" in fields:
            return list_vocabulary(fields["root"].annotation, path)
        words = []
        for name, field in fields.items():
            if not field.exclude:
                words += [f"{path}.{name}", *list_vocabulary(field.annotation, f"{path}.{name}")]
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        words = [f"{path}={member.value}" for member in annotation]
    elif get_origin(annotation) is Literal:
        words = [f"{path}={getattr(value, 'value', value)}" for value in get_args(annotation)]
    else:
        members = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
        words = [word for member in members for word in list_vocabulary(member, path + _label(member))]
    return sorted(set(words))


def _label(member):
    """Keep the fields of tasks, services and dev environments apart."""
    field = getattr(member, "model_fields", {}).get("type")
    return f"<{field.default}>" if field and field.default in ("task", "service", "dev-environment") else ""


def _client_model(name):
    return getattr(import_module(f"dstack._internal.core.models.{SPEC_MODULES[name]}"), name)


def _dump(spec):
    return json.loads(spec.model_dump_json() if hasattr(spec, "model_dump_json") else spec.json())


def _answer(question, argument):
    try:
        return globals()[question](argument)
    except Exception as error:  # noqa: BLE001 (the client's validators raise all kinds)
        return {"refused": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    question, arguments = json.load(sys.stdin)
    json.dump([_answer(question, argument) for argument in arguments], sys.stdout)
