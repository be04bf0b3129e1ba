"""Copies of the source with a safeguard switched off, to show that the checker can fail."""

import shutil

from tests.support.clients import REPOSITORY

PACKAGES = ("dstackd", "backends", "fleets", "runs")

# Each edit is a file, a text that it holds once, and what takes its place.
SABOTAGES = {
    "version-check": [
        ("dstackd/core/bulk.py", " AND version = %s", " AND %s >= 0"),
        ("dstackd/core/changes.py", "(versions)) == versions", "(versions))"),
    ],
    # The key is also how a machine is found, so that goes by the launch's tag instead.
    "idempotency-key": [
        ("backends/aws/tickets.py", 'request["ClientToken"] = token.hex', "pass"),
        (
            "backends/aws/machines.py",
            '{"client-token": ticket.token.hex}',
            "owned_by(server_id, ticket.token)",
        ),
    ],
    # Both of its uses: an agent that reconnects starts from the first byte, and the link appends what comes.
    "log-offset": [
        ("fleets/link/intent.py", '"output_offset": intent.output_size', '"output_offset": 0'),
        (
            "fleets/link/observations.py",
            "report.offset + report.size - allocation.output_size",
            "report.size",
        ),
    ],
}


def edited_files(name):
    texts = {}
    for path, old, new in SABOTAGES[name]:
        text = texts.get(path) or (REPOSITORY / path).read_text()
        assert text.count(old) == 1, f"{path} no longer holds {old!r} once"
        texts[path] = text.replace(old, new)
    return texts


def copy_source(folder, names):
    for package in PACKAGES:
        shutil.copytree(REPOSITORY / package, folder / package)
    for name in names:
        for path, text in edited_files(name).items():
            (folder / path).write_text(text)
    return folder
