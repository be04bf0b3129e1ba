"""Rules for names that several providers share."""

import re

LONGEST_NAME = 63  # As of a label in DNS.
DOCKER_HUB = "docker.io"


def name_with_suffix(words: str, suffix: str, *, longest: int = LONGEST_NAME) -> str:
    """A letter, then lower-case letters, digits and `-`. It keeps as much of `words` as fits."""
    stem = re.sub("[^a-z0-9]+", "-", words.lower()).lstrip("-0123456789") or "dstackd"
    return f"{stem[: longest - len(suffix) - 1].rstrip('-')}-{suffix}"


def registry_of(image: str) -> str:
    """As Docker tells a host from the first part of a repository's name."""
    first, slash, _ = image.partition("/")
    return first if slash and ("." in first or ":" in first or first == "localhost") else DOCKER_HUB
