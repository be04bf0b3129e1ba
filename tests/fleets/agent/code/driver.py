"""Builds the `code` of workloads."""


def clone(url, **fields):
    unset = dict.fromkeys(["token", "private_key", "branch", "commit", "user_name", "user_email"])
    return {"url": url, "single_branch": True, **unset, **fields}


def code(host, *, clone=None, upload=None, path=".", if_exists="error", files=None):
    """`upload` is the repo's diff or archive, and `files` maps paths to archives."""
    repo = {"path": path, "if_exists": if_exists, "clone": clone, "upload": upload and host.store(upload)}
    archives = [{"path": path, "upload": host.store(content)} for path, content in (files or {}).items()]
    return {"repo": repo if clone or upload else None, "archives": archives}


def output(link, script="true", **fields):
    """Of a job that must succeed."""
    ended, printed = link.run(script, **fields)
    assert (ended["ending"], ended["exit_status"]) == ("exited", 0), (ended, printed)
    return printed.decode()


def failure(link, **fields):
    ended, _ = link.run(**fields)
    assert (ended["ending"], ended["started"]) == ("failed_to_start", False), ended
    return ended["message"]
