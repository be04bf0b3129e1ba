"""Our models against the real clients'."""

from contextlib import suppress

from pydantic import ValidationError

from runs.specs.older_clients import patch_run_spec
from runs.specs.run import RunSpec
from tests.runs.specs.samples import (
    FILES,
    FOLDER,
    MODELS,
    SAMPLES,
    dump,
    list_targets,
    model_for,
    normalise,
    replace_at,
)
from tests.support.client_specs import (
    ask_client,
    list_client_vocabulary,
    list_vocabulary,
    read_reply,
    send_file,
)
from tests.support.clients import client_python
from tests.support.compare_specs import compare_folder, list_differences

ODD_VALUES = [None, True, False, 0, 1, 1.5, "", "off", "a/b", "1..2", "~x", "/\x1c", [], {}]


def ask_current(question, arguments):
    return ask_client(client_python("0.22.5"), question, arguments)


def ask_old(question, arguments):
    return ask_client(client_python("0.20.7"), question, arguments)


def for_old_client(spec):
    return patch_run_spec(spec, (0, 20, 7)) if model_for(spec) is RunSpec else spec


def test_files_parse_to_the_clients_values():
    assert compare_folder(client_python("0.22.5"), FOLDER) == {path.name: [] for path in FILES}


def test_fields_and_fixed_values_are_the_clients():
    theirs = ask_current(list_client_vocabulary, list(MODELS))
    for model, words in zip(MODELS.values(), theirs, strict=True):
        # The client calls this router `smg`, but sends `sglang`.
        assert set(list_vocabulary(model)) == {word.replace("=smg", "=sglang") for word in words}


def test_what_the_client_sends_comes_back_unchanged():
    for sent in ask_current(send_file, [str(path) for path in FILES]):
        assert list_differences(normalise(sent), sent) == []


def test_the_client_reads_back_whatever_we_accept():
    accepted = {}
    for sample, place in list_targets(map(normalise, SAMPLES.values())):
        for value in ODD_VALUES:
            with suppress(ValidationError):
                spec = model_for(sample).model_validate(replace_at(sample, place, value))
                accepted[spec.model_dump_json()] = dump(spec)
    specs = list(accepted.values())
    for spec, read in zip(specs, ask_current(read_reply, specs), strict=True):
        assert read.get("refused") is None
        assert read == spec


def test_what_the_old_client_sends_comes_back_unchanged():
    sent = ask_old(send_file, [str(path) for path in FILES if ".new." not in path.name])
    assert [spec["refused"] for spec in sent if "refused" in spec] == []
    replies = [for_old_client(normalise(spec)) for spec in sent]
    assert list_differences(ask_old(read_reply, replies), sent) == []


def test_the_old_client_can_read_every_run_of_the_new_one():
    runs = [normalise(spec) for spec in SAMPLES.values() if model_for(spec) is RunSpec]
    read = ask_old(read_reply, [for_old_client(spec) for spec in runs])
    assert [spec["refused"] for spec in read if "refused" in spec] == []
