"""Reading what workloads printed, and deleting it when it is old."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from uuid import UUID

from django.db import transaction

from fleets.models import Allocation, OutputChunk

MAX_PAGE_BYTES = 4 * 1024 * 1024
_CHUNKS_PRUNED_AT_ONCE = 200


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


def prune_output(allocation_ids: Collection[UUID], note: str, *, now: datetime) -> None:
    """Replace what ended workloads printed with a note, which every reader then shows as their output."""
    unpruned = Allocation.objects.filter(id__in=allocation_ids, output_pruned_at=None)
    chunks = OutputChunk.objects.filter(allocation__in=unpruned)
    while OutputChunk.objects.filter(id__in=chunks.values("id")[:_CHUNKS_PRUNED_AT_ONCE]).delete()[0]:
        pass  # In batches, each a short transaction of its own.
    data = f"{note}\n".encode()
    fields = {"offset": 0, "size": len(data), "compressed": zlib.compress(data), "received_at": now}
    with transaction.atomic():
        ids = list(unpruned.order_by("id").select_for_update().values_list("id", flat=True))
        OutputChunk.objects.bulk_create(OutputChunk(allocation_id=each, **fields) for each in ids)
        Allocation.objects.filter(id__in=ids).update(output_pruned_at=now)
