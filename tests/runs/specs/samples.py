"""The sample files, and whole specs made from them. `*.new.dstack.yml` use what 0.20.7 lacks."""

from functools import reduce
from operator import getitem
from pathlib import Path

from dstackd.core.documents import load_yaml
from fleets.specs.fleet import FleetSpec
from fleets.specs.gateway import GatewaySpec
from fleets.specs.volume import VolumeSpec
from runs.specs.run import RunSpec
from tests.support.client_specs import spec_name_for

FOLDER = Path(__file__).parent / "configurations"
FILES = sorted(FOLDER.glob("*.dstack.yml"))
MODELS = {model.__name__: model for model in (RunSpec, FleetSpec, VolumeSpec, GatewaySpec)}

CLIENT_FIELDS = {
    "RunSpec": {
        "run_name": "train",
        "repo_id": "model-1",
        "repo_data": {"repo_type": "remote", "repo_name": "model", "repo_branch": "main"},
        "file_archives": [{"id": "0b0e5a52-6f0c-4d5e-9a53-3c1f4a7d2e10", "path": "/data"}],
        "profile": {"name": "team", "fleets": ["research/shared"], "backends": ["aws", "slurm"]},
    },
    "FleetSpec": {"profile": {"name": "default"}},
}


def read_sample(path):
    configuration = load_yaml(path.read_bytes())
    return {"configuration": configuration, **CLIENT_FIELDS.get(spec_name_for(configuration["type"]), {})}


def model_for(spec):
    return MODELS[spec_name_for(spec["configuration"]["type"])]


def dump(spec):
    return spec.model_dump(mode="json", warnings="error")


def normalise(spec):
    return dump(model_for(spec).model_validate(spec))


def list_places(value, path=()):
    """The path of every value inside a document."""
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [place for key, child in children for place in [(*path, key), *list_places(child, (*path, key))]]


def list_targets(documents):
    """Each place with a document that has it. Those alike in type, there and as a whole, count once."""
    targets = {}
    for document in documents:
        for place in list_places(document):
            value = reduce(getitem, place, document)
            targets.setdefault((document["configuration"]["type"], place, type(value)), (document, place))
    return list(targets.values())


def replace_at(document, place, value):
    if not place:
        return value
    copy = document.copy()
    copy[place[0]] = replace_at(document[place[0]], place[1:], value)
    return copy


SAMPLES = {path.name: read_sample(path) for path in FILES}
