"""Reading a file of credentials that the server's configuration names."""

import json
from pathlib import Path

from dstackd.core.errors import Refused

LARGEST_KEY_BYTES = 64 * 1024


def read_key_file(folder: Path, field: str, filename: str) -> str:
    """`field` is the one that names it. Raises `Refused`."""
    try:
        with (folder / Path(filename).expanduser()).open("rb") as file:
            content = file.read(LARGEST_KEY_BYTES + 1)
        if 0 < len(content) <= LARGEST_KEY_BYTES:
            return content.decode(json.detect_encoding(content))
        why = "it is far larger than a key" if content else "it is empty"
    except OSError as error:
        why = str(error.strerror)
    except UnicodeDecodeError:
        why = "it is not text"
    except (RuntimeError, ValueError) as error:  # An unknown user's home, or a NUL.
        why = str(error).rstrip(".")
    raise Refused(f"`{field}` ({filename}) cannot be read: {why}.")
