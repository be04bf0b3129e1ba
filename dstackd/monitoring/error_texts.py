"""An error's text without the program's values, which Python and libraries quote and which may be secrets.

A word stays only if it is known not to be data: it is in the code that raised the error, or is Python's own.
"""

import builtins
import os
import re
import traceback
from collections.abc import Iterator
from types import FrameType

from dstackd.core.changes import Conflict, IllegalStep

HIDDEN = "\N{HORIZONTAL ELLIPSIS}"
MAX_LENGTH = 1000

_PUNCTUATION = "'\"`()[]{}<>,.:;!?"
_WORD = re.compile(r"\S+")
# The interpreter and the C parts of its library and of psycopg2 have no code to look into.
_NATIVE_WORDS = frozenset(
    """
    Errno NoneType a access already an and argument arguments assignment associated at attribute base be
    between by byte bytes-like call callable can can't cannot changed closed codec concatenate connection
    convert could cursor decode defined depth dictionary division during empty encode enough exceeded
    expected failed file for found from function got has import in index indices instances integer integers
    invalid is item iterable iteration keyword literal local many maximum missing module multiple must name
    named new no No not object of on only operand operation or out position positional recursion refused
    required sequence server size slices start string subscriptable support supported takes the thread timed
    timeout to too type(s unexpected unexpectedly unhashable unpack unsupported value values variable was
    were where with zero
    """.split()  # noqa: SIM905
) | frozenset(vars(builtins))


def safe_text(error: BaseException) -> str:
    if isinstance(error, Conflict | IllegalStep):  # They name only rows and statuses.
        return str(error)
    if state := _database_state(error):
        return state
    try:
        text = str(error)[:MAX_LENGTH]
    except Exception:  # noqa: BLE001  # Its class may be a plugin's.
        return HIDDEN
    known = _NATIVE_WORDS | {_bare(word) for each in _known_texts(error) for word in each.split()} - {""}
    return _WORD.sub(lambda word: word[0] if _bare(word[0]) in known else HIDDEN, text)


def _bare(word: str) -> str:
    return word.strip(_PUNCTUATION)


def _database_state(error: BaseException) -> str | None:
    """PostgreSQL's own text quotes values and rows. Its class, such as `UniqueViolation`, says the same."""
    if (details := getattr(error, "diag", None)) is None or not getattr(details, "sqlstate", None):
        return None
    names = {kind: getattr(details, f"{kind}_name") for kind in ("table", "column", "constraint")}
    return ", ".join([f"SQLSTATE {details.sqlstate}", *(f"{kind} {it}" for kind, it in names.items() if it)])


def _known_texts(error: BaseException) -> Iterator[str]:
    if isinstance(error, OSError) and isinstance(error.errno, int) and 0 < error.errno < 256:
        yield f"{error.errno} {os.strerror(error.errno)}"
    if isinstance(error, AttributeError):
        yield type(error.obj).__name__
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
        yield from _texts_of(frame)


def _texts_of(frame: FrameType) -> Iterator[str]:
    code = frame.f_code
    yield from (*code.co_names, *code.co_varnames)
    yield from (constant for constant in code.co_consts if isinstance(constant, str))
    yield from (type(value).__name__ for value in list(frame.f_locals.values()))
