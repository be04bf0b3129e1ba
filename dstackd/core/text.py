"""Text for people: messages that can be stored, and the words in them."""

from collections.abc import Iterable

MAX_MESSAGE_LENGTH = 2000


def storable(message: str) -> str:
    """Return a message from outside, such as a host's error, in a form that PostgreSQL accepts."""
    escaped = message.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    return escaped if len(escaped) <= MAX_MESSAGE_LENGTH else escaped[: MAX_MESSAGE_LENGTH - 1] + "…"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def without_markup(text: str) -> str:
    """For a field that the client prints: it reads square brackets as markup, and may crash on them."""
    return text.replace("[", "(").replace("]", ")")


def as_sentences(*texts: str | None) -> str:
    return " ".join(f"{text.rstrip('.')}." for text in texts if text)
