"""Files that the command line names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from pydantic import ValidationError

from dstackd.core.errors import Refused
from dstackd.core.specs.problems import describe_error


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes one refusal that starts with its path."""
    try:
        yield
    except OSError as error:
        raise Refused(f"{path}: {error.strerror}.") from None
    except Refused as error:
        raise Refused(f"{path}: {error}") from None
    except ValidationError as error:
        raise Refused(f"{path}: {describe_error(error)}.") from None


def read_limited(path: Path) -> bytes:
    """As much as a request's body may have."""
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise Refused(f"the file is over the limit of {limit // 2**20} MiB.")
    return data
