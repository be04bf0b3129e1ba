import gzip
import io
import os
import tarfile
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest

from fleets.agent.code.archives import BadArchive, check_archive, unpack_archive
from tests.support.code import AWKWARD_FILES, archive, member, read_files


def unpack(content, target, *, has_root=True):
    unpack_archive(io.BytesIO(content), target, has_root=has_root, heed=lambda: None)


def symlink(name, target):
    return member(name, SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, LNKTYPE, linkname=target)


GOOD = archive({"top/a": b"a" * 600, "top/b": b"b"})
SPARSE = {"GNU.sparse.map": "0,1", "GNU.sparse.size": str(2**40)}
REFUSED = {
    "a parent": (archive({"../x": b""}), "'../x' is outside"),
    "a parent further in": (archive({"top/a/../../x": b""}), "is outside"),
    "an absolute path": (archive({"/tmp/x": b""}), "'/tmp/x' is outside"),
    "a link upwards": (archive({}, symlink("top/l", "../../x")), "'top/l' points outside"),
    "an absolute link": (archive({}, symlink("top/l", "/etc")), "points outside its folder, to '/etc'"),
    "a link that climbs out of another": (
        archive({}, symlink("top/d/up", ".."), symlink("top/d/e/l", "../up/../..")),
        "'top/d/e/l' points outside",
    ),
    "a file through a link": (archive({}, symlink("top/l", "."), member("top/l/x")), "inside a link"),
    "a file over a link": (archive({}, symlink("top/l", "x"), member("top/l")), "twice"),
    "a link over a folder": (archive({"top/d/x": b""}, symlink("top/d", ".")), "twice"),
    "a hard link outwards": (archive({}, hard_link("top/l", "/etc/passwd")), "'/etc/passwd' is outside"),
    "a hard link to a link": (
        archive({}, symlink("top/d/up", ".."), hard_link("top/l", "top/d/up")),
        "points to no file",
    ),
    "a bomb of hard links": (
        archive({"top/a": bytes(2**20)}, *(hard_link(f"top/{n}", "top/a") for n in range(1025))),
        "more than 1 GiB",
    ),
    "a sparse bomb": (archive({}, member("top/a", content=b"x", pax_headers=SPARSE)), "sparse"),
    "a compressed bomb": (gzip.compress(archive({"top/a": bytes(2**22)})), "uncompressed"),
    "a device": (archive({}, member("top/null", CHRTYPE)), "'top/null' is a device"),
    "a pipe": (archive({}, member("top/pipe", FIFOTYPE)), "special file"),
    "a huge header": (archive({"top/" + "x" * 2**20: b""}), "a header of more than"),
    "endless depth": (archive({"top/" + "d/" * 200 + "x": b""}), "folders deep"),
    "cut short in a file": (GOOD[:700], "not a whole"),
    "cut short between files": (GOOD[:1536], "not a whole"),
    "a damaged header": (GOOD[:1536] + b"junk" + GOOD[1540:], "not a whole"),
    "no bytes": (b"", "not a whole"),
}


@pytest.mark.parametrize("has_root", [True, False])
@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_archive_is_refused_with_its_cause(content, cause, has_root, tmp_path):
    with pytest.raises(BadArchive, match=cause):
        check_archive(io.BytesIO(content), has_root=has_root)
    with pytest.raises(BadArchive, match=cause):
        unpack(content, tmp_path / "target", has_root=has_root)
    assert {path.name for path in tmp_path.iterdir()} <= {"target"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (archive({"a": b"", "b": b""}), "'b' is outside"),
        (archive({}, symlink("top", "x")), "points outside"),
        (archive(), "empty"),
    ],
    ids=["two", "a link", "none"],
)
def test_an_archive_of_files_has_one_real_root(content, cause):
    with pytest.raises(BadArchive, match=cause):
        check_archive(io.BytesIO(content), has_root=True)


def test_folders_that_are_only_implied_count_as_entries():
    content = archive({f"top/{number}" + "/d" * 99: b"" for number in range(2001)})
    with pytest.raises(BadArchive, match="more than 200000"):
        check_archive(io.BytesIO(content), has_root=True)


@pytest.mark.parametrize("root", ["data", ".", ".."])
def test_the_root_takes_the_targets_name_and_the_rest_arrives_exactly(root, tmp_path):
    files = AWKWARD_FILES | {os.fsdecode(b"latin-\xe9"): b"1", "line\nbreak": b"2"}
    members = [member(f"{root}/{name}", content=content) for name, content in files.items()]
    unpack(archive({}, member(root, DIRTYPE), *members), tmp_path / "target")
    assert read_files(tmp_path / "target") == files


def test_links_modes_and_times_are_kept_but_not_setuid(tmp_path):
    program = member("top/bin/run", tarfile.REGTYPE, b"x", mode=0o6750, mtime=1_000_000)
    links = symlink("top/d/soft", "../bin/run"), hard_link("top/hard", "top/bin/run")
    unpack(archive({}, member("top/bin", DIRTYPE, mode=0o555), program, *links), tmp_path / "target")

    found = (tmp_path / "target/d/soft").stat()
    assert (found.st_mode & 0o7777, found.st_mtime, found.st_nlink) == (0o750, 1_000_000, 2)
