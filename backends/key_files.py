"""Reading a file of credentials that the server's configuration names. Each function raises `Refused`."""

import json
from pathlib import Path

from dstackd.core.errors import Refused

LARGEST_KEY_BYTES = 64 * 1024


def read_key_file(folder: Path, field: str, filename: str) -> str:
    """`field` is the one that names it."""
    subject = f"`{field}` ({filename})"
    try:
        content = read_small_file(folder / Path(filename).expanduser(), subject, LARGEST_KEY_BYTES)
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        why = "it is not text"
    except (RuntimeError, ValueError) as error:  # An unknown user's home, or a NUL.
        why = str(error).rstrip(".")
    raise Refused(f"{subject} cannot be read: {why}.")


def read_small_file(path: Path, subject: str, largest_bytes: int) -> bytes:
    """`subject` is what a refusal calls it."""
    try:
        with path.open("rb") as file:
            content = file.read(largest_bytes + 1)
        if 0 < len(content) <= largest_bytes:
            return content
        why = f"it is larger than {largest_bytes // 1024:,} KiB" if content else "it is empty"
    except OSError as error:
        why = str(error.strerror)
    except ValueError as error:  # A NUL.
        why = str(error)
    raise Refused(f"{subject} cannot be read: {why}.")
