"""Compare how dstackd and a dstack client parse the configuration files in a folder. Nothing is run.

python -m tests.support.compare_specs CLIENT_PYTHON FOLDER
"""

import argparse
import sys
from pathlib import Path

from pydantic import ValidationError

from dstackd.core.errors import MalformedDocument
from runs.specs.files import parse_configuration
from tests.support.client_specs import ask_client, send_file

ABSENT = "(absent)"


def compare_folder(client_python, folder):
    """Return each file's name with its differences. A file that either side refuses has one."""
    paths = sorted(path for path in Path(folder).iterdir() if path.suffix in (".yml", ".yaml"))
    sent = ask_client(client_python, send_file, [str(path) for path in paths])
    return {path.name: _compare_file(path, spec) for path, spec in zip(paths, sent, strict=True)}


def list_differences(ours, theirs, path=""):
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return [
            difference
            for key in ours | theirs
            for difference in list_differences(
                ours.get(key, ABSENT), theirs.get(key, ABSENT), f"{path}.{key}"
            )
        ]
    is_same = ours == theirs and type(ours) is type(theirs)
    return [] if is_same else [f"{path}: dstackd has {ours!r}, the client {theirs!r}"]


def _compare_file(path, sent):
    if "refused" in sent:
        return [f"the client refuses it: {sent['refused']}"]
    try:
        configuration = parse_configuration(path.read_bytes())
    except (MalformedDocument, ValidationError) as error:
        return [f"dstackd refuses it: {error}"]
    return list_differences(configuration.model_dump(mode="json", warnings="error"), sent["configuration"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("client_python")
    parser.add_argument("folder")
    arguments = parser.parse_args()
    results = compare_folder(arguments.client_python, arguments.folder)
    for name, differences in results.items():
        for difference in differences:
            print(f"{name}: {difference}")
    same = sum(not differences for differences in results.values())
    print(f"{same} of {len(results)} files parse to the same values")
    return 0 if same == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
