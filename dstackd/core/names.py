"""What things may be called. The rules are dstack's, so that names carry over."""

import random
import re
from dataclasses import dataclass
from itertools import count
from typing import Any

from django.db.models import QuerySet

from dstackd.core.errors import Refused

_ADJECTIVES = "amber brisk calm deft eager gentle hardy keen lucid mellow nimble quiet spry steady tidy vivid"
_NOUNS = "alder badger cedar condor dune egret fjord gecko heron ibis lark marten osprey pika tapir wren"


@dataclass(frozen=True)
class NameRule:
    pattern: str
    in_words: str

    def check(self, kind: str, name: str) -> None:
        if not re.fullmatch(self.pattern, name):
            raise Refused(f"'{name[:250]}' cannot be the name of a {kind}. Use {self.in_words}.")


def _word(longest: int) -> NameRule:
    return NameRule(rf"[A-Za-z0-9_-]{{1,{longest}}}", f"1 to {longest} letters, digits, '-' and '_'")


RESOURCE_NAME = NameRule(
    r"[a-z][a-z0-9-]{1,40}", "2 to 41 lower-case letters, digits and '-', starting with a letter"
)
USER_NAME = _word(60)
PROJECT_NAME = _word(50)
SECRET_NAME = _word(200)


def generate_name(existing: QuerySet[Any]) -> str:
    """Return an `adjective-noun-N` that none of these rows has."""
    stem = f"{random.choice(_ADJECTIVES.split())}-{random.choice(_NOUNS.split())}"
    taken = set(existing.filter(name__startswith=stem).values_list("name", flat=True))
    return next(name for number in count(1) if (name := f"{stem}-{number}") not in taken)
