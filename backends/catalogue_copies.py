"""The last good copy of each provider's prices, which stays in use while the source is down or broken."""

import hashlib
import logging
import zlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings

from backends.catalogue import WAY_OUT, BrokenCatalogue, PriceList, read_rows
from backends.catalogue_sources import Edition, fetch_edition, is_remote
from backends.deadlines import Deadline
from backends.errors import Unsure
from backends.models import CatalogueCopy
from backends.side_by_side import start
from dstackd.core.text import storable

CHECK_EVERY = timedelta(minutes=15)
RETRY_AFTER = timedelta(minutes=1)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prices:
    rows: PriceList
    trouble: str = ""  # Why they may be old.


def load_prices(provider: str, deadline: Deadline, *, now: datetime) -> Prices:
    """Look for a new edition if it is time. Raises `BrokenCatalogue` if there has never been a good one."""
    copy = CatalogueCopy.objects.filter(provider=provider).first()
    source = _digest(settings.CATALOGUE_URL)  # The URL may hold a password.
    known_version = copy.version if copy and copy.source == source else ""
    if copy is None or copy.source != source or copy.due_at <= now or not is_remote(settings.CATALOGUE_URL):
        fetch = partial(fetch_edition, settings.CATALOGUE_URL, provider, known_version=known_version)
        try:
            if edition := deadline.wait_for(start(fetch)):
                return Prices(_adopt(edition, provider, source, copy, now))
            _note_check(provider, source=source, trouble="", due_at=now + CHECK_EVERY)
            trouble = ""
        except (BrokenCatalogue, Unsure) as error:
            trouble = storable(str(error) if isinstance(error, BrokenCatalogue) else "is slow to answer")
            if copy is None:
                raise BrokenCatalogue(trouble) from None
            _note_check(
                provider, source=source, version=known_version, trouble=trouble, due_at=now + RETRY_AFTER
            )
    else:
        trouble = copy.trouble
    assert copy is not None  # Only a known version gives no edition.
    return _prices_of(copy, trouble)


def stored_prices(provider: str) -> Prices:
    """Without a look at the source. A provider that is not in the catalogue has none."""
    copy = CatalogueCopy.objects.filter(provider=provider).first()
    return _prices_of(copy, copy.trouble) if copy else Prices(PriceList())


def hasten_check(provider: str, *, now: datetime) -> None:
    _note_check(provider, due_at=now)


def _prices_of(copy: CatalogueCopy, trouble: str) -> Prices:
    rows = read_rows(zlib.decompress(copy.packed_text).decode())
    since = f"{copy.fetched_at:%Y-%m-%d %H:%M} UTC"
    return Prices(
        rows, trouble and f"The price catalogue {trouble}. The copy of {since} is in use. {WAY_OUT}"
    )


def _adopt(
    edition: Edition, provider: str, source: str, earlier: CatalogueCopy | None, now: datetime
) -> PriceList:
    rows = edition.read()
    fields = {"source": source, "version": edition.version, "trouble": "", "due_at": now + CHECK_EVERY}
    digest = _digest(edition.text)
    if earlier is None or earlier.digest != digest:
        fields |= {
            "digest": digest,
            "packed_text": zlib.compress(edition.text.encode()),
            "skipped": rows.skipped,
            "fetched_at": now,
        }
        if rows.skipped:
            logger.warning(
                "Skipped %d rows of the prices of %s, the first at %s",
                rows.skipped,
                provider,
                rows.first_flaw,
            )
    CatalogueCopy.objects.update_or_create(provider=provider, defaults=fields)
    return rows


def _note_check(provider: str, **fields: object) -> None:
    CatalogueCopy.objects.filter(provider=provider).update(**fields)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
