"""Storing and reading blobs, a piece at a time, so that none is ever whole in memory."""

import hashlib
from datetime import datetime
from typing import IO

from django.db import transaction
from django.db.models import QuerySet

from fleets.agent.protocol import PIECE_BYTES
from fleets.models import Blob, BlobPiece

_PIECES_PER_COMMIT = 8  # SQLite has one writer at a time, and the link must not wait long for its turn.


def hash_of(file: IO[bytes]) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(PIECE_BYTES):
        digest.update(block)
    return digest.hexdigest()


def store_blob(file: IO[bytes], digest: str, size: int, *, now: datetime) -> Blob:
    """Call outside a transaction. Two may store the same bytes at once, and either may break off."""
    blob, _ = Blob.objects.update_or_create(hash=digest, defaults={"size": size, "stored_at": now})
    if not blob.is_whole:
        file.seek(0)
        offsets = range(0, size, PIECE_BYTES)
        for first in range(0, len(offsets), _PIECES_PER_COMMIT):
            pieces = [
                BlobPiece(blob=blob, offset=offset, data=file.read(PIECE_BYTES))
                for offset in offsets[first : first + _PIECES_PER_COMMIT]
            ]
            BlobPiece.objects.bulk_create(pieces, ignore_conflicts=True)
        blob.is_whole = True
        blob.save(update_fields=["is_whole"])
    return blob


def read_piece(digest: str, offset: int) -> bytes:
    """Empty if there is none."""
    pieces = BlobPiece.objects.filter(blob_id=digest, offset=offset).values_list("data", flat=True)
    return b"".join(pieces)


def prune_blobs(unwanted: QuerySet[Blob], *, stored_before: datetime) -> None:
    stale = unwanted.filter(stored_at__lt=stored_before)
    for digest in list(stale.values_list("hash", flat=True)):
        with transaction.atomic():
            # Asked again under the row's lock: whoever stores it meanwhile raises `stored_at` first.
            for blob in stale.filter(hash=digest).select_for_update():
                blob.delete()
