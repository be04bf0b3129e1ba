from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
