"""What things may be called. The rules are dstack's, so that names carry over."""

import re
from dataclasses import dataclass

from dstackd.core.errors import Refused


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
