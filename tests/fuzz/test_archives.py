"""Any archive is refused by the server with a `BadArchive`, or the host unpacks it, inside its folder."""

import errno
import io
import os
import shutil
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleets.agent.code.archives import BadArchive, check_archive, unpack_archive
from tests.support.code import archive, member, read_files
from tests.support.fuzzing import fuzzed

BLOCK = tarfile.BLOCKSIZE
# The target is this deep in its sandbox, so that no name here leads out of that, even if a check fails.
DEPTH = 24

PART = st.sampled_from(["a", "b", "a", "b", "..", ".", "", "é", "\udce9", "n" * 255, "n" * 256, "x\0"])
PATH = st.lists(PART, min_size=1, max_size=3).map("/".join).map(lambda path: path.lstrip("/"))
NAME = PATH.map("top/{}".format) | st.sampled_from(["top", "top/a", "top/b", "..", "../a", "other"])
NUMBER = st.sampled_from(
    ["0", "1", "-1", "-512", "-1536", "1.5", "1e30", "nan", "", "x", "600", "9" * 19, "9" * 30]
)
PAX = st.dictionaries(
    st.sampled_from(["size", "mtime", "uid", "hdrcharset", "GNU.sparse.size", "GNU.sparse.realsize"]),
    NUMBER,
    max_size=1,
)
MEMBER = st.one_of(
    st.builds(member, NAME, content=st.sampled_from([b"", b"x", bytes(BLOCK + 1)]), pax_headers=PAX),
    st.builds(member, NAME, st.just(tarfile.DIRTYPE), mode=st.sampled_from([0, 0o7777]), pax_headers=PAX),
    st.builds(member, NAME, st.just(tarfile.SYMTYPE), linkname=PATH),
    st.builds(member, NAME, st.just(tarfile.LNKTYPE), linkname=NAME),
)
FIELDS = {100: 8, 124: 12, 136: 12}  # The offsets and lengths of a header's mode, size and time.
DAMAGE = st.one_of(
    *(
        st.tuples(
            st.just(offset),
            st.sampled_from([-1, -BLOCK, -3 * BLOCK, 1, BLOCK, 2**55]).map(
                lambda number, size=size: tarfile.itn(number, size, tarfile.GNU_FORMAT)
            ),
        )
        for offset, size in FIELDS.items()
    ),
    st.tuples(st.just(156), st.sampled_from([bytes([kind]) for kind in b"01257xgLKS?"])),  # Its type.
    st.tuples(st.just(482), st.just(b"\1")),  # That a sparse file's header goes on.
)
FILES = st.dictionaries(
    st.tuples(
        st.sampled_from(["", "d/", "d/e e/"]), st.text(st.characters(exclude_characters="/\0"), max_size=40)
    ).map(lambda parts: "f".join(parts).encode(errors="replace").decode()),
    st.binary(max_size=2 * BLOCK),
    min_size=1,
    max_size=4,
)


class Counted(io.BytesIO):
    reads = 0

    def read(self, size=-1):
        self.reads += 1
        assert self.reads < 1000, "The reader goes in circles."
        return super().read(size)


def damage(content, number, offset, value):
    """Change one of its headers, with a checksum to match."""
    starts = [at for at in range(0, len(content), BLOCK) if content[at + 257 : at + 262] == b"ustar"]
    start = starts[number % len(starts)]
    header = bytearray(content[start : start + BLOCK])
    header[offset : offset + len(value)] = value
    header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    return content[:start] + header + content[start + BLOCK :]


def refusal(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except BadArchive as error:
        return str(error)


@pytest.fixture
def sandbox(tmp_path):
    tmp_path.joinpath(*"d" * DEPTH).mkdir(parents=True)
    return tmp_path.resolve()


def leads_in_circles(path):
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def check_outcome(content, sandbox, *, has_root):
    target = sandbox.joinpath(*"d" * DEPTH, "target")
    shutil.rmtree(target) if target.is_dir() else target.unlink(missing_ok=True)
    refused = refusal(check_archive, Counted(content), has_root=has_root)
    outcome = refusal(unpack_archive, Counted(content), target, has_root=has_root, heed=lambda: None)
    assert bool(outcome) == bool(refused), outcome or refused
    found = {Path(folder, name) for folder, folders, files in os.walk(sandbox) for name in folders + files}
    for path in found - set(target.parents):
        assert leads_in_circles(path) or Path(os.path.realpath(path)).is_relative_to(target)
        assert not path.lstat().st_mode & 0o7000


@fuzzed(80)
@given(st.lists(MEMBER, min_size=1, max_size=4), st.booleans())
def test_any_members_are_refused_or_stay_inside(sandbox, members, has_root):
    check_outcome(archive({}, *members), sandbox, has_root=has_root)


@fuzzed(80)
@given(st.lists(st.tuples(st.integers(0, 5), DAMAGE), min_size=1, max_size=2), st.none() | st.integers(0, 12))
def test_a_damaged_or_short_archive_is_refused_or_stays_inside(sandbox, damages, blocks):
    link = member("top/l", tarfile.SYMTYPE, linkname="d/a")
    content = archive({"top/d/a": b"a" * 600, "top/é": b""}, member("top/e", tarfile.DIRTYPE), link)
    for number, (offset, value) in damages:
        content = damage(content, number, offset, value)
    check_outcome(content[: blocks and blocks * BLOCK], sandbox, has_root=True)


@fuzzed(20)
@given(FILES)
def test_files_arrive_as_they_were_packed(files):
    with TemporaryDirectory() as sandbox:
        unpack_archive(io.BytesIO(archive(files)), Path(sandbox, "target"), has_root=False, heed=lambda: None)
        assert read_files(Path(sandbox, "target")) == files


PLAIN = archive({"top/a": b"", "top/b": b""})
REFUSED = {
    "files that overlap": (
        archive({}, member("top/a", pax_headers={"GNU.sparse.realsize": "600"}), member("top/b")),
        "not a whole",
    ),
    "cut short in a sparse header": (
        damage(damage(PLAIN, 1, 156, b"S"), 1, 482, b"\1")[:1024],
        "not a whole",
    ),
    "a name that Linux cannot hold": (archive({"top/" + "é" * 128: b""}), "more than 255 bytes"),
    "a long link": (archive({}, member("top/l", tarfile.SYMTYPE, linkname="a/" * 2048)), "is too long"),
    "a NUL in a link": (archive({}, member("top/l", tarfile.SYMTYPE, linkname="é\0")), "holds a NUL"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_the_server_refuses_what_no_host_could_unpack(content, cause):
    with pytest.raises(BadArchive, match=cause):
        check_archive(io.BytesIO(content), has_root=True)


@pytest.mark.parametrize("time", ["nan", "1e30"])
def test_a_file_arrives_although_no_clock_has_its_time(time, tmp_path):
    content = archive({}, member("a", content=b"x", pax_headers={"mtime": time}))
    unpack_archive(io.BytesIO(content), tmp_path / "target", has_root=False, heed=lambda: None)
    assert read_files(tmp_path / "target") == {"a": b"x"}
