"""A job's log for people: windows of whole lines, and a search. None holds more than a block of it."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID

from django.db.models import F, Subquery
from django.db.models.functions import Coalesce

from fleets.models import OutputChunk

WINDOW_BYTES = 64 * 1024
BLOCK_BYTES = 1024 * 1024
SEARCH_STEP_BYTES = 8 * BLOCK_BYTES
MAX_MATCHES = 100  # Of one step.
MAX_PHRASE_LENGTH = 200

_OVERLAP_BYTES = 4096  # Where a line is longer than a block, so that no match is cut in two.
_CONTEXT = 120  # Characters on each side of a match.
# Colours and cursor moves, and titles and links. Neither reaches over the end of a line.
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))


@dataclass(frozen=True)
class Window:
    start: int
    end: int  # Where the next one starts.
    text: str
    unfinished: str  # The log's last line, if that has no end yet. The next window has it again.
    is_last: bool


@dataclass(frozen=True)
class Match:
    offset: int  # Of its line.
    before: str
    found: str
    after: str


@dataclass(frozen=True)
class Findings:
    matches: list[Match]
    next_offset: int | None  # None: the whole log has been searched.


class Log:
    """As long as it was when this was made."""

    def __init__(self, allocation_id: UUID) -> None:
        self._chunks = OutputChunk.objects.filter(allocation_id=allocation_id)
        ends = self._chunks.order_by("-offset").values_list(F("offset") + F("size"), flat=True)
        self.size: int = ends.first() or 0

    def blocks(self) -> Iterator[bytes]:
        """All of it, as it was printed. No cursor stays open between two, so any thread may take the next."""
        for start in range(0, self.size, BLOCK_BYTES):
            yield self._read(start, start + BLOCK_BYTES)

    def window_from(self, start: int) -> Window:
        start = min(start, self.size)
        return self._window(start, self._read(start, start + WINDOW_BYTES))

    def window_before(self, end: int) -> Window:
        end = min(end, self.size)
        start = max(end - WINDOW_BYTES, 0)
        data = self._read(start, end)
        cut = data.find(b"\n", 0, -1) + 1 if start else 0
        if end == self.size:
            return self._window(start + cut, data[cut:])
        return Window(start + cut, end, _as_shown(data[cut:]), "", is_last=False)

    def search(self, phrase: str, start: int) -> Findings:
        """One step of a search for a phrase, in any letter case and whatever its colours."""
        pattern, limit = re.compile(re.escape(phrase), re.IGNORECASE), start + SEARCH_STEP_BYTES
        matches: list[Match] = []
        while start < min(limit, self.size):
            data = self._read(start, start + BLOCK_BYTES)
            length = BLOCK_BYTES
            if start + BLOCK_BYTES < self.size:
                length = data.rfind(b"\n") + 1
                data, length = (data[:length], length) if length else (data, BLOCK_BYTES - _OVERLAP_BYTES)
            for match in _matches_in(data, start, phrase, pattern):
                if len(matches) == MAX_MATCHES:
                    return Findings(matches, match.offset)
                matches.append(match)
            start += length
        return Findings(matches, start if start < self.size else None)

    def _window(self, start: int, data: bytes) -> Window:
        is_last = start + WINDOW_BYTES >= self.size
        length = data.rfind(b"\n") + 1
        if not length and not is_last:
            length = _before_last_character(data) or WINDOW_BYTES
        unfinished = _as_shown(data[length:]) if is_last else ""
        return Window(start, start + length, _as_shown(data[:length]), unfinished, is_last)

    def _read(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        first = self._chunks.filter(offset__lte=start).order_by("-offset").values("offset")[:1]
        chunks = self._chunks.filter(offset__gte=Coalesce(Subquery(first), start), offset__lt=end)
        return b"".join(
            zlib.decompress(compressed)[max(start - offset, 0) : end - offset]
            for offset, compressed in chunks.order_by("offset").values_list("offset", "compressed")
        )


def _before_last_character(data: bytes) -> int:
    """Where to cut a line that fills a window, whose end may fall inside a character."""
    starts = (at for at in reversed(range(len(data))[-4:]) if data[at] & 0xC0 != 0x80)
    return next(starts, len(data))


def _plain(data: bytes) -> str:
    return _ESCAPES.sub(b"", data).translate(None, _CONTROLS).decode(errors="replace")


def _as_shown(data: bytes) -> str:
    """A progress bar redraws its line after a carriage return, so only the last drawing counts."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _plain(data).split("\n"))


def _matches_in(data: bytes, offset: int, phrase: str, pattern: re.Pattern[str]) -> Iterator[Match]:
    text = _plain(data)
    if phrase.casefold() not in text.casefold():  # Many times faster than the pattern.
        return
    for raw, line in zip(data.split(b"\n"), text.split("\n"), strict=True):
        if found := pattern.search(line):
            before = line[max(found.start() - _CONTEXT, 0) : found.start()].rpartition("\r")[2]
            after = line[found.end() : found.end() + _CONTEXT].partition("\r")[0]
            yield Match(offset, before, found[0], after)
        offset += len(raw) + 1
