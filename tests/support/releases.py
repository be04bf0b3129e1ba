"""Earlier releases of the server, out of the repository's own history."""

import os
import shutil
import subprocess
import warnings

from tests.support.clients import REPOSITORY

# Each release adds its commit, and none is ever taken off.
RELEASES = [
    "bf1b2cc7b4a0a15e7bd75b4e84eb3a988565d498",  # SSH fleets, attach and code, but no clouds or services.
]
PACKAGES = ("dstackd", "backends", "fleets", "runs")


class MissingRelease(UserWarning):
    pass


def unpack_release(commit, folder, *, repository=REPOSITORY):
    """Put its packages in the folder. A shallow clone or a source archive gives the oldest that it has."""
    folder.mkdir()
    if _unpack(repository, commit, folder):
        return
    substitute = _oldest_commit(repository)
    if not (substitute and _unpack(repository, substitute, folder)):
        substitute = "the working tree"
        for name in PACKAGES:
            shutil.copytree(repository / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    warnings.warn(
        f"The commit {commit} is not here, so {substitute} stands in.", MissingRelease, stacklevel=2
    )


def packages_imported_from(folder):
    """An unpacked release has no bytecode until an interpreter imports it."""
    return tuple(name for name in PACKAGES if any((folder / name).glob("__pycache__/__init__.*.pyc")))


def _oldest_commit(repository):
    """Between releases a migration may still be edited, and the commits before that cannot be upgraded."""
    edited = _git(repository, "log", "-1", "--format=%H", "--diff-filter=MD", "--", "*/migrations/*.py")
    commits = edited or _git(repository, "rev-list", "--first-parent", "--max-parents=0", "HEAD")
    return commits.decode().strip()


def _unpack(repository, commit, folder):
    if archive := _git(repository, "archive", commit, *PACKAGES):
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
    return bool(archive)


def _git(repository, *arguments):
    """Nothing if it fails. It neither takes a repository further up for this one, nor fetches."""
    command = ["git", "--git-dir", repository / ".git", *arguments]
    environment = {"PATH": os.environ["PATH"], "GIT_NO_LAZY_FETCH": "1"}
    process = subprocess.run(command, cwd=repository, env=environment, capture_output=True)
    return b"" if process.returncode else process.stdout
