"""The upgrade test finds a tree to start from, however the sources came here."""

import shutil

import pytest

from tests.support.code import commit, git
from tests.support.releases import PACKAGES, MissingRelease, unpack_release


@pytest.fixture
def history(tmp_path):
    """The commits of `origin`, whose packages hold their number. That of 2 edits a migration."""
    origin = tmp_path / "origin"
    origin.mkdir()
    git(origin, "init", "--quiet")
    return [
        commit(
            origin,
            {f"{name}/__init__.py": b"%d" % number for name in PACKAGES}
            | {"runs/migrations/0001_initial.py": b"draft" if number < 2 else b"final"},
        )
        for number in range(5)
    ]


def unpacked(release, repository):
    unpack_release(release, repository.parent / "release", repository=repository)
    return int((repository.parent / "release/runs/__init__.py").read_text())


@pytest.mark.filterwarnings("error")
def test_a_whole_clone_gives_the_release(history, tmp_path):
    assert unpacked(history[0], tmp_path / "origin") == 0


@pytest.mark.parametrize(("depth", "expected"), [(1, 4), (2, 3), (4, 2)])
def test_a_shallow_clone_gives_its_oldest_commit_with_todays_migrations(history, tmp_path, depth, expected):
    git(tmp_path, "clone", "--quiet", f"--depth={depth}", (tmp_path / "origin").as_uri(), "clone")

    with pytest.warns(MissingRelease, match=f"{history[expected]} stands in"):
        assert unpacked(history[0], tmp_path / "clone") == expected


def test_a_source_archive_gives_itself_even_inside_a_repository(history, tmp_path):
    shutil.copytree(tmp_path / "origin", tmp_path / "copy", ignore=shutil.ignore_patterns(".git"))
    sources = (tmp_path / "copy").rename(tmp_path / "origin/sources")

    with pytest.warns(MissingRelease, match="the working tree stands in"):
        assert unpacked(history[0], sources) == 4
