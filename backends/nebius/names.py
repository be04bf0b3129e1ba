"""Names and labels. Nebius publishes no rules for them, so these are strict."""

import re
from collections.abc import Mapping
from uuid import UUID

from backends.errors import Fatal
from backends.names import LONGEST_NAME, name_with_suffix

_BOOT_DISK = "-boot"
_KEY = re.compile(rf"[a-z][-_a-z0-9]{{0,{LONGEST_NAME - 1}}}")
_VALUE = re.compile(rf"[-_a-z0-9]{{0,{LONGEST_NAME}}}")


def machine_name(words: str, token: UUID) -> str:
    """It keeps as much of `words` as leaves room for its disk's name."""
    return name_with_suffix(words, token.hex, longest=LONGEST_NAME - len(_BOOT_DISK))


def boot_disk_name(machine: str) -> str:
    return machine + _BOOT_DISK


def check_labels(labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        if not (_KEY.fullmatch(key) and _VALUE.fullmatch(value)):
            raise Fatal(
                f"The tag '{key[:80]}: {value[:80]}' cannot be a label on Nebius. Use at most {LONGEST_NAME} "
                "lower-case letters, digits, '_' and '-' in a key and in a value, and a letter first in keys."
            )
