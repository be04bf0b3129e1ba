"""GCP's rules for names and labels, and the links by which its resources refer to each other."""

import re
import unicodedata
from collections.abc import Mapping

from backends.errors import Fatal
from backends.names import LONGEST_NAME

NAME = r"[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?"
PROJECT = rf"(?:[-a-z0-9.]{{1,253}}:)?(?:{NAME}|[0-9]{{1,19}})"  # Old ones start with a domain.
MOST_LABELS = 64
SCOPE = "https://www.googleapis.com/auth/cloud-platform"  # With it, roles alone decide what is allowed.


def is_name(text: str) -> bool:
    return re.fullmatch(NAME, text) is not None


def name_in(link: str) -> str:
    return link.rpartition("/")[2]


def path_of(link: str) -> str:
    """From `projects/` on. What comes before it varies with the API's version."""
    return link[max(link.find("projects/"), 0) :]


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def check_labels(labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        if not (key[:1].isalpha() and _is_label_text(key) and _is_label_text(value)):
            raise Fatal(
                f"GCP forbids the tag '{key[:80]}: {value[:80]}'. Use at most {LONGEST_NAME} lower-case "
                "letters, digits, '_' and '-' in a key and in a value, and start the key with a letter."
            )
    if len(labels) > MOST_LABELS:
        raise Fatal(
            f"GCP allows {MOST_LABELS} tags, and with the backend's and the server's own "
            f"there are {len(labels)}. Remove some."
        )


def _is_label_text(text: str) -> bool:
    return len(text) <= LONGEST_NAME and all(
        char in "_-" or unicodedata.category(char).startswith(("Ll", "Lo", "N")) for char in text
    )
