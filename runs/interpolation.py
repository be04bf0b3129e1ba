"""`${{ … }}` and `${NAME}` in a run's texts. A second dollar sign, as in `$${NAME}`, keeps one as it is."""

import re
from collections.abc import Callable, Iterator, Mapping

from dstackd.core.errors import Refused

MAX_VALUE_BYTES = 127 * 1024  # Linux allows 128 KiB for one argument, or one variable with its name.
MAX_ENV_BYTES = 1024 * 1024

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


def as_env_templates(env: Mapping[str, str], secrets: Mapping[str, str]) -> dict[str, str]:
    templates, total = {}, 0
    for name, text in env.items():
        templates[name] = as_env_template(text, secrets)
        if (total := total + len(name) + len(templates[name])) > MAX_ENV_BYTES:
            raise Refused(f"`env` is over the limit of {MAX_ENV_BYTES // 1024} KiB in all, with its secrets.")
    return templates


def as_env_template(text: str, secrets: Mapping[str, str]) -> str:
    """Fill in the secrets, and return a `string.Template` whose variables are the text's own `${NAME}`."""

    def translate(match: re.Match[str]) -> str:
        if match["reference"] is None:
            return match["variable"] or "$$"
        return literal(_secret(match["reference"].strip(), secrets, field="env"))

    return _substitute(text, translate, field="env")


def fill_in_login(text: str, secrets: Mapping[str, str], env: Mapping[str, str]) -> str:
    """Resolve a part of `registry_auth`, which may refer to secrets and to the run's `env`."""

    def resolve(match: re.Match[str]) -> str:
        if match["reference"] is None:
            return match[0]
        namespace, _, name = match["reference"].strip().partition(".")
        if namespace == "env" and name in env:
            return fill_in_login(env[name], secrets, {})
        return _secret(match["reference"].strip(), secrets, field="registry_auth")

    return _substitute(text, resolve, field="registry_auth")


def _substitute(text: str, replace: Callable[[re.Match[str]], str], *, field: str) -> str:
    """Gives up as soon as the result is too long: many references to a long value could fill the memory."""
    length = len(text.encode())

    def measured(match: re.Match[str]) -> str:
        nonlocal length
        value = replace(match)
        length += len(value.encode()) - len(match[0].encode())
        check()
        return value

    def check() -> None:
        if length > MAX_VALUE_BYTES:
            raise Refused(f"A value in `{field}` is over the limit of {MAX_VALUE_BYTES // 1024} KiB.")

    check()
    return _TOKEN.sub(measured, text)


def _secret(reference: str, secrets: Mapping[str, str], *, field: str) -> str:
    name = reference.removeprefix(_SECRETS)
    if name == reference:
        raise Refused(f"`{field}` can refer to secrets, but not to `{reference}`.")
    if name not in secrets:
        raise Refused(f"Secret '{name}' does not exist in the project. Add it with `dstack secret set`.")
    return secrets[name]


def literal(text: str) -> str:
    """The template that stands for exactly `text`."""
    return text.replace("$", "$$")
