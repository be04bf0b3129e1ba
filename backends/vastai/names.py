"""Vast.ai's names for places and GPUs, as users write them."""

import re

from backends.protocol import Json

NOWHERE = "unknown"

_NOT_OF_THE_MODEL = re.compile(r"^Tesla |^RTX (?=A\d)| (PCIE|SXM\d?|PC)$", re.IGNORECASE)
_WORDS = re.compile(r"(Q(?=RTX))?(RTX|GTX|QUADRO|TITAN)?(PRO)?([A-Z]*\d+)?(S(?=TI))?(.*)")
_AS_SPELT = {
    "QUADRO": "Quadro",
    "TITAN": "Titan",
    "TI": "Ti",
    "ADA": "Ada",
    "XP": "Xp",
    "LAPTOP": "laptop",
    "MOBILE": "Mobile",
    "MAX-Q": "Max-Q",
    "G": "g",
}
_FORMS = ("{}", "Tesla {}", "RTX {}", "{} PCIE", "{} SXM", "{} SXM4")


def region_of(row: Json) -> str:
    """`New York, US` is `us-newyork`."""
    place, comma, country = (row.get("geolocation") or NOWHERE).rpartition(",")
    return "".join((f"{country}-{place}" if comma else country).lower().split())


def country_of(region: str) -> str:
    return region.partition("-")[0].upper()


def gpu_name(name: str) -> str:
    return _NOT_OF_THE_MODEL.sub("", name.replace("_", " ")).replace(" ", "")


def spellings_of(name: str) -> list[str]:
    """All that `gpu_name` could have made this name of. A search takes only exact names."""
    words = _WORDS.match(name.upper())
    assert words is not None
    *series, model, attached, suffix = (_AS_SPELT.get(word, word) for word in words.groups(""))
    stem = " ".join(filter(None, [*series, model + attached]))
    guesses = {form.format(f"{stem}{gap}{suffix}".strip()) for form in _FORMS for gap in ("", " ")}
    return sorted(guess for guess in guesses if gpu_name(guess).upper() == name.upper())
