"""The agent's client putting files into a container that has not started."""

import io
import os
import tarfile
from uuid import uuid4

import pytest

from fleets.agent.docker.engine import Engine, EngineRefused
from fleets.agent.polling import deadline_in

from .driver import IMAGE

IS_FOLDER = 1 << 31


class Created:
    def __init__(self, mounted):
        self.engine, self.mounted = Engine(), mounted
        name, _, tag = IMAGE.partition(":")
        self.engine.open("POST", "/images/create", {"fromImage": name, "tag": tag}).read_all(deadline_in(60))
        body = {"Image": IMAGE, "WorkingDir": "/work", "HostConfig": {"Binds": [f"{mounted}:/mnt/data:rw"]}}
        created = self.engine.call("POST", "/containers/create", {"name": f"test-{uuid4()}"}, body)
        self.path = f"/containers/{created['Id']}"

    def put(self, folder, files, **query):
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.uid = len(data), 1234
                archive.addfile(member, io.BytesIO(data))
        content.seek(0)
        pieces = iter(lambda: content.read(100_000), b"")
        self.engine.upload(f"{self.path}/archive", {"path": folder, **query}, pieces)

    def get(self, path):
        content = self.engine.open("GET", f"{self.path}/archive", {"path": path}).read_all(deadline_in(60))
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            return archive.getmembers()[0].uid, archive.extractfile(archive.getmembers()[0]).read()


@pytest.fixture
def created(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine.docker_host)
    created = Created(tmp_path)
    yield created
    created.engine.command("DELETE", created.path)


def test_a_large_archive_arrives_whole_with_its_owners(created):
    data = os.urandom(5_000_000)
    created.put("/work", {"src/weights": data})
    assert created.get("/work/src/weights") == (1234, data)
    assert created.engine.stat(created.path, "/work/src/weights")["size"] == len(data)
    assert created.engine.stat(created.path, "/work/src")["mode"] == IS_FOLDER | 0o755
    assert created.engine.stat(created.path, "/work/missing") is None


def test_an_archive_reaches_into_mounts(created):
    created.put("/", {"mnt/data/note": b"hello"})
    assert (created.mounted / "note").read_bytes() == b"hello"


REFUSALS = {
    "a missing folder": ("/missing", "note", "Could not find the file /missing"),
    "a file for a folder": ("/etc/passwd", "note", "not a directory"),
    "a file over a folder": ("/", "etc", "cannot overwrite directory"),
    "a way out": ("/work", "../note", "is outside of"),
}


@pytest.mark.parametrize(("folder", "name", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_archive_gives_the_engines_words(created, folder, name, words):
    with pytest.raises(EngineRefused, match=words):
        created.put(folder, {name: bytes(1_000_000)}, noOverwriteDirNonDir="true")
