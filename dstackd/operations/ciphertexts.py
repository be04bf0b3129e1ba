"""Every stored ciphertext: the values of the columns named `encrypted_*`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Model

from dstackd.core.encryption import decrypt, encrypt, key_of
from dstackd.core.models import Installation
from dstackd.operations.schema import current_tables

PREFIX = "encrypted_"
_AT_ONCE = 100


@dataclass(frozen=True)
class Ciphertext:
    model: type[Model]
    column: str
    row_id: Any
    text: str

    @property
    def place(self) -> str:
        return f"{self.model._meta.db_table}.{self.column}"


@dataclass(frozen=True)
class Census:
    old: int  # Values that need another key than the first.
    unreadable: Counter[str]  # By their places.

    @property
    def losses(self) -> str:
        return ", ".join(f"{count} in {place}" for place, count in sorted(self.unreadable.items()))


def take_census(keys: Sequence[str]) -> Census:
    old, unreadable = 0, Counter[str]()
    for each in _stored():
        if (key := key_of(each.text, keys)) is None:
            unreadable[each.place] += 1
        elif key != keys[0]:
            old += 1
    return Census(old, unreadable)


def encrypt_again(keys: Sequence[str]) -> int:
    """Bring what needs an older key under the first, each value in a commit of its own. Return how many."""
    count = 0
    for each in _stored():
        if key_of(each.text, keys) in keys[1:]:
            # Only if it is still what was read: whoever wrote meanwhile wins.
            unchanged = each.model._base_manager.filter(pk=each.row_id, **{each.column: each.text})
            count += unchanged.update(**{each.column: encrypt(decrypt(each.text))})
    return count


def _stored() -> Iterator[Ciphertext]:
    """The installation's last: until a rotation reaches its probe, no process starts without the old key."""
    for model in sorted(current_tables().values(), key=lambda model: model is Installation):
        for column in (it.name for it in model._meta.local_concrete_fields if it.name.startswith(PREFIX)):
            left = rows = model._base_manager.filter(**{f"{column}__gt": ""}).order_by("pk")
            while batch := list(left.values_list("pk", column)[:_AT_ONCE]):
                yield from (Ciphertext(model, column, *row) for row in batch)
                left = rows.filter(pk__gt=batch[-1][0])
