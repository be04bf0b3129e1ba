"""A working tree as the user has it: a clone, at their commit, with their uncommitted changes."""

from __future__ import annotations

from pathlib import Path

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
_DIFF_MEMORY_BYTES = 2**30  # Git inflates every binary patch in memory first, so this stops a bomb.


def check_out(git: Git, clone: Clone, target: Path) -> None:
    branch, commit = clone["branch"], clone["commit"]
    options = ["--progress", "--no-checkout", *([f"--branch={branch}"] if branch else [])]
    options += ["--single-branch"] if clone["single_branch"] else []
    identity = {"user.name": clone["user_name"], "user.email": clone["user_email"]}
    options += [f"--config={name}={value}" for name, value in identity.items() if value]
    try:
        git.run(target.parent, "clone", *options, "--", clone["url"], target.name)
        if commit:
            _fetch_commit(git, clone, commit, target)
        elif not git.succeeds(target, "rev-parse", "--verify", "HEAD"):
            raise GitFailed("it is empty, or has no default branch")
        if commit and not branch:
            git.run(target, "checkout", "--progress", "--force", "--detach", commit)
        else:
            git.run(target, "reset", "--hard", "--quiet", commit or "HEAD", "--")
        if (target / ".gitmodules").exists():
            git.run(target, "submodule", "update", "--init", "--recursive", "--progress")
    except GitFailed as error:
        message = f"Cannot clone {quote(clone['url'])}: {error}."
        if any(words in str(error) for words in _DENIALS):
            message += " The git credentials were refused. Run `dstack init` with a valid token or key."
        raise StartFailed(message) from None


def apply_diff(git: Git, diff: Path, target: Path) -> None:
    options = ["--whitespace=nowarn", "-p1" if _has_prefixes(diff) else "-p0"]
    memory_bytes = _DIFF_MEMORY_BYTES + 4 * diff.stat().st_size
    try:
        git.run(target, "apply", *options, str(diff), memory_bytes=memory_bytes)
    except GitFailed as error:
        is_bomb = "Out of memory" in str(error)
        cause = f"it unpacks to more than {_DIFF_MEMORY_BYTES >> 30} GiB" if is_bomb else str(error)
        raise StartFailed(
            f"The diff of your local changes does not apply: {cause}. Commit and push them, or undo them."
        ) from None


def _fetch_commit(git: Git, clone: Clone, commit: str, target: Path) -> None:
    def is_here() -> bool:
        return git.succeeds(target, "cat-file", "-e", f"{commit}^{{commit}}")

    # Not every server gives out a commit by its hash, and none by a short one.
    for wanted in (commit, "+refs/heads/*:refs/remotes/origin/*"):
        if is_here():
            return
        git.succeeds(target, "fetch", "--progress", "--", "origin", wanted)
    if not is_here():
        raise StartFailed(f"The commit {commit} is not in {quote(clone['url'])}. Check the hash, or push it.")


def _has_prefixes(diff: Path) -> bool:
    """With `diff.noprefix` in the user's configuration, a header names a file the same way twice."""
    with diff.open("rb") as file:
        for line in file:
            if line.startswith(b"diff --git "):
                names = line[len(b"diff --git ") :].rstrip(b"\n")
                if names[: len(names) // 2] == names[len(names) // 2 + 1 :]:
                    return False
    return True
