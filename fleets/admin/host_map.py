"""A fleet's hosts by blocks, with who holds each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import ClassVar, cast
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery
from django.dispatch import Signal
from django.utils.html import format_html
from django.utils.safestring import mark_safe

from dstackd.core.admin.cells import Tone
from dstackd.core.admin.sections import Section, Table, page_url
from fleets.admin.host_summary import MAX_LISTED, load_hosts, state_of
from fleets.models import Allocation, BlockClaim, Instance

MAX_HOSTS = 256

# Sent with `owner_ids`. A higher app answers with a `Holder` for each of those that it knows.
naming_holders = Signal()

_HUES = range(0, 360, 30)


@dataclass(frozen=True)
class Holder:
    name: str
    user: str
    url: str


@dataclass(frozen=True)
class Stretch:
    """Neighbouring blocks of one holder, or free ones."""

    count: int
    label: str
    holder: Holder | None = None
    hue: int = 0

    def as_html(self) -> str:
        title = f'title="{escape(self.label)}"'
        if self.holder is None:
            return f'<span style="--count: {self.count}" {title}></span>'
        url, name = escape(self.holder.url), escape(self.holder.name)
        return f'<a href="{url}" style="--count: {self.count}; --hue: {self.hue}" {title}>{name}</a>'


@dataclass(frozen=True)
class Host:
    name: str
    url: str
    summary: str
    state: str
    tone: Tone
    stretches: Sequence[Stretch]

    def as_html(self) -> str:
        """A template takes several times as long, which tells in a full map."""
        url, name, summary, state = map(escape, (self.url, self.name, self.summary, self.state))
        return mark_safe(
            f'<li class="tone-{self.tone}">'
            f'<p><a href="{url}" title="{summary}">{name}</a> <span class="badge">{state}</span></p>'
            f'<p class="quiet">{summary}</p>'
            f'<div class="blocks">{"".join(it.as_html() for it in self.stretches)}</div></li>'
        )


@dataclass(frozen=True)
class HostMap:
    template: ClassVar[str] = "admin/fleets/host_map.html"

    hosts: Sequence[Host]
    left_out: int
    title: str = "Map"


def map_sections(instances: QuerySet[Instance]) -> list[Section]:
    """The map, and a table of the holders. Hosts beyond the map are only counted."""
    shown = load_hosts(instances, MAX_HOSTS)
    owners, held = _load_owners(shown), _count_held_blocks(instances)
    in_sight = {owner_id for instance in shown for owner_id in owners[instance.id].values()}
    in_sight.update(owner_id for owner_id, _ in held.most_common(MAX_LISTED))
    holders: dict[UUID, Holder] = {}
    for _, named in naming_holders.send(Instance, owner_ids=in_sight):
        holders |= cast(Mapping[UUID, Holder], named)
    hues = _choose_hues(in_sight)
    hosts = [_host(instance, owners[instance.id], holders, hues) for instance in shown]
    return [HostMap(hosts, max(instances.count() - len(hosts), 0)), _holders_table(held, holders, hues)]


def _count_held_blocks(instances: QuerySet[Instance]) -> Counter[UUID]:
    """By owner, as `_load_owners` sees them."""
    claims = BlockClaim.objects.filter(instance__in=instances)
    # A join would read every allocation that there ever was.
    owner = Subquery(Allocation.objects.filter(id=OuterRef("allocation_id")).values("owner_id"))
    held = Counter(claims.order_by("id").values_list(owner, flat=True))
    launching = instances.filter(held_for__isnull=False).exclude(id__in=claims.values("instance_id"))
    for owner_id, blocks in launching.values_list("held_for", "total_blocks"):
        held[cast(UUID, owner_id)] += blocks or 1
    return held


def _load_owners(instances: Sequence[Instance]) -> Mapping[UUID, Mapping[int, UUID]]:
    """Of each instance's blocks. One that is being launched for a run counts as that run's."""
    owners: defaultdict[UUID, dict[int, UUID]] = defaultdict(dict)
    claims = BlockClaim.objects.filter(instance_id__in=[instance.id for instance in instances])
    for instance_id, block, owner_id in claims.values_list("instance_id", "block", "allocation__owner_id"):
        owners[instance_id][block] = owner_id
    for instance in instances:
        if instance.held_for and not owners[instance.id]:
            owners[instance.id] = dict.fromkeys(range(instance.total_blocks or 1), instance.held_for)
    return owners


def _choose_hues(owner_ids: Iterable[UUID]) -> dict[UUID, int]:
    """Each gets the free one nearest to its own, and so mostly keeps it while others come and go."""
    hues: dict[UUID, int] = {}
    free: list[int] = []
    for owner_id in sorted(owner_ids):
        free, own = free or list(_HUES), owner_id.int % 360
        hues[owner_id] = min((abs(hue - own), hue) for hue in free)[1]
        free.remove(hues[owner_id])
    return hues


def _host(
    instance: Instance, owners: Mapping[int, UUID], holders: Mapping[UUID, Holder], hues: Mapping[UUID, int]
) -> Host:
    stretches = []
    for owner_id, group in groupby(range(instance.total_blocks or len(owners)), key=owners.get):
        first, *others = group
        label = f"Blocks {first} to {others[-1]}" if others else f"Block {first}"
        if owner_id is None or (holder := holders.get(owner_id)) is None:
            stretches.append(Stretch(len(others) + 1, f"{label}: {'held' if owner_id else 'free'}"))
        else:
            stretches.append(
                Stretch(len(others) + 1, f"{label}: {holder.name}, of {holder.user}", holder, hues[owner_id])
            )
    return Host(
        instance.name, page_url(Instance, instance.id), _summary(instance), *state_of(instance), stretches
    )


def _summary(instance: Instance) -> str:
    if not instance.offer_data:
        return instance.hostname
    hardware = instance.offer_data["hardware"]
    gpus = hardware["gpus"]
    size = f"{len(gpus)} x {gpus[0]['name']}" if gpus else f"{hardware['cpus']} CPU"
    return " · ".join(filter(None, [size, instance.hostname]))


def _holders_table(held: Counter[UUID], holders: Mapping[UUID, Holder], hues: Mapping[UUID, int]) -> Section:
    swatch = '<a class="holder" style="--hue: {}" href="{}">{}</a>'
    rows = [
        (format_html(swatch, hues[owner_id], holder.url, holder.name), holder.user, count)
        for owner_id, count in held.most_common(MAX_LISTED)
        if (holder := holders.get(owner_id))
    ]
    title = "Who holds blocks" if len(held) <= MAX_LISTED else f"The {MAX_LISTED} runs with the most blocks"
    return Table(title, ("run", "user", "blocks"), rows, if_empty="Nobody.")
