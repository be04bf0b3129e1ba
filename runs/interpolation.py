"""`${{ … }}` and `${NAME}` in a run's texts. A second dollar sign, as in `$${NAME}`, keeps one as it is."""

import re
from collections.abc import Iterator, Mapping

from dstackd.core.errors import Refused

_TOKEN = re.compile(
    r"(?P<escaped>\$\$(?=\{))|\$\{\{(?P<reference>[^{}]*)\}\}|(?P<variable>\$\{[A-Za-z_]\w*\})|\$", re.ASCII
)
_SECRETS = "secrets."


def references(text: str) -> Iterator[str]:
    return (match["reference"].strip() for match in _TOKEN.finditer(text) if match["reference"] is not None)


def secret_names(text: str) -> set[str]:
    return {name.removeprefix(_SECRETS) for name in references(text) if name.startswith(_SECRETS)}


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace the references that `values` has, and leave everything else alone."""
    return _TOKEN.sub(lambda match: values.get((match["reference"] or "").strip(), match[0]), text)


def as_env_template(text: str, secrets: Mapping[str, str]) -> str:
    """Fill in the secrets, and return a `string.Template` whose variables are the text's own `${NAME}`."""

    def translate(match: re.Match[str]) -> str:
        if match["reference"] is None:
            return match["variable"] or "$$"
        reference = match["reference"].strip()
        name = reference.removeprefix(_SECRETS)
        if name == reference:
            raise Refused(
                f"`env` can refer only to secrets, not to `{reference}`. Write `$${{{{` to keep it."
            )
        if name not in secrets:
            raise Refused(f"Secret '{name}' does not exist in the project. Add it with `dstack secret set`.")
        return literal(secrets[name])

    return _TOKEN.sub(translate, text)


def literal(text: str) -> str:
    """The template that stands for exactly `text`."""
    return text.replace("$", "$$")
