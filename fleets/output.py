"""Reading what workloads printed."""

import zlib
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from uuid import UUID

from fleets.models import OutputChunk

MAX_PAGE_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class Piece:
    offset: int
    received_at: datetime
    data: bytes


@dataclass(frozen=True)
class Page:
    pieces: list[Piece]
    next_offset: int | None  # None: nothing more, so far.


def read_output(
    allocation_id: UUID,
    *,
    from_offset: int | None = None,
    after: datetime | None = None,
    before: datetime | None = None,
    descending: bool = False,
    limit: int = 1000,
) -> Page:
    """Return up to `limit` pieces and `MAX_PAGE_BYTES`, starting with the one at `from_offset`."""
    bounds = {
        "offset__lte" if descending else "offset__gte": from_offset,
        "received_at__gt": after,
        "received_at__lt": before,
    }
    chunks = OutputChunk.objects.filter(allocation_id=allocation_id).order_by(
        "-offset" if descending else "offset"
    )
    chunks = chunks.filter(**{bound: value for bound, value in bounds.items() if value is not None})
    # The sizes come first, so that only what fits the page is ever loaded.
    sizes = list(chunks.values_list("offset", "size")[: limit + 1])
    count = sum(total <= MAX_PAGE_BYTES for total in accumulate(size for _, size in sizes[:limit]))
    wanted = chunks.filter(offset__in=[offset for offset, _ in sizes[:count]])
    pieces = [Piece(chunk.offset, chunk.received_at, zlib.decompress(chunk.compressed)) for chunk in wanted]
    return Page(pieces, sizes[count][0] if count < len(sizes) else None)
