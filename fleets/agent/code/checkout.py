"""A working tree as the user has it: a clone, at their commit, with their uncommitted changes."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

from ..protocol import Clone
from ..runtime import StartFailed, quote
from .git import Git, GitFailed

_DENIALS = (
    "Authentication failed",
    "Permission denied (",
    "could not read Username",
    "returned error: 401",
    "returned error: 403",
)
_RENEW = "The git credentials were refused. Run `dstack init` with a valid token or key."
_SAME_CREDENTIALS = "A submodule gets only the credentials of the repo itself, and a public repo has none."
_DIFF_MEMORY_BYTES = 2**30  # Git inflates every binary patch in memory first, so this stops a bomb.


def check_out(git: Git, clone: Clone, target: Path, await_diff: Callable[[], Path] | None) -> None:
    with _explaining(f"Cannot clone {quote(clone['url'])}", _RENEW):
        _clone(git, clone, target)
    diff = await_diff() if await_diff else None
    moves_submodules = diff is not None and _moves_submodules(diff)
    if diff:
        # Only the index holds a submodule's commit.
        _apply_diff(git, diff, target, to_index=moves_submodules)
    with _explaining("Cannot clone the repo's submodules", _SAME_CREDENTIALS):
        if (target / ".gitmodules").exists():
            git.run(target, "submodule", "update", "--init", "--recursive", "--progress")
        if moves_submodules:
            git.run(target, "reset", "--quiet")


@contextmanager
def _explaining(failure: str, when_denied: str) -> Iterator[None]:
    try:
        yield
    except GitFailed as error:
        is_denied = any(words in str(error) for words in _DENIALS)
        raise StartFailed(f"{failure}: {error}." + (f" {when_denied}" if is_denied else "")) from None


def _clone(git: Git, clone: Clone, target: Path) -> None:
    branch, commit = clone["branch"], clone["commit"]
    options = ["--progress", "--no-checkout", *(["--single-branch"] if clone["single_branch"] else [])]
    identity = {"user.name": clone["user_name"], "user.email": clone["user_email"]}
    options += [f"--config={name}={value}" for name, value in identity.items() if value]
    source = ["--", clone["url"], target.name]
    is_branch_gone = False
    try:
        git.run(target.parent, "clone", *options, *([f"--branch={branch}"] if branch else []), *source)
    except GitFailed as error:
        if not (commit and f"Remote branch {branch} not found" in str(error)):
            raise
        is_branch_gone = True  # As after a merged pull request. The commit is still there.
        git.run(target.parent, "clone", *options, *source)
    if commit:
        _fetch_commit(git, clone, commit, target)
    elif not git.succeeds(target, "rev-parse", "--verify", "HEAD"):
        raise GitFailed("it is empty, or has no default branch")
    if commit and (is_branch_gone or not branch):
        git.run(
            target, "checkout", "--progress", "--force", *(["-B", branch] if branch else ["--detach"]), commit
        )
    else:
        git.run(target, "reset", "--hard", "--quiet", commit or "HEAD", "--")


def _apply_diff(git: Git, diff: Path, target: Path, *, to_index: bool) -> None:
    options = ["--whitespace=nowarn", "--unidiff-zero", "-p1" if _has_prefixes(diff) else "-p0"]
    options += ["--index"] if to_index else []
    memory_bytes = _DIFF_MEMORY_BYTES + 4 * diff.stat().st_size
    try:
        git.run(target, "apply", *options, str(diff), memory_bytes=memory_bytes)
    except GitFailed as error:
        is_bomb = "Out of memory" in str(error)
        cause = f"it unpacks to more than {_DIFF_MEMORY_BYTES >> 30} GiB" if is_bomb else str(error)
        raise StartFailed(
            f"The diff of your local changes does not apply: {cause}. Commit and push them, or undo them. "
            "Git settings that change what `git diff` prints can cause this too, such as diff.external."
        ) from None


def _fetch_commit(git: Git, clone: Clone, commit: str, target: Path) -> None:
    def is_here() -> bool:
        return git.succeeds(target, "cat-file", "-e", f"{commit}^{{commit}}")

    if is_here():
        return
    git.succeeds(target, "fetch", "--progress", "--", "origin", commit)
    if not is_here():  # Not every server gives out a commit by its hash, and none by a short one.
        git.run(target, "fetch", "--progress", "--", "origin", "+refs/heads/*:refs/remotes/origin/*")
    if not is_here():
        raise StartFailed(f"The commit {commit} is not in {quote(clone['url'])}. Check the hash, or push it.")


def _moves_submodules(diff: Path) -> bool:
    with diff.open("rb") as file:
        return any(line.startswith((b"+Subproject commit ", b"-Subproject commit ")) for line in file)


def _has_prefixes(diff: Path) -> bool:
    """With `diff.noprefix` in the user's configuration, a header has the files' bare names."""
    names = b""
    with diff.open("rb") as file:
        for line in (line.rstrip(b"\n") for line in file):
            if line.startswith(b"diff --git "):
                names = line[len(b"diff --git ") :]
                if names[: len(names) // 2] == names[len(names) // 2 + 1 :]:
                    return False
            elif line.startswith((b"rename from ", b"copy from ")):
                return not names.startswith(line.split(b" ", 2)[2] + b" ")
    return True
