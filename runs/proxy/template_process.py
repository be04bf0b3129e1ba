"""Renders chat templates: a line of JSON in, and one out. Its arguments are the import path."""

import json
import resource
import signal
import sys
from functools import cache
from typing import Any, NoReturn

CPU_SECONDS = 2
MEMORY_BYTES = 512 * 2**20
MAX_PROMPT_LENGTH = 8 * 2**20


def main() -> None:
    sys.path[:] = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process, even inside C code.
        try:
            outcome = {"prompt": _render(**json.loads(line))}
        except MemoryError:
            return
        except Exception as error:  # noqa: BLE001  # A template can raise anything.
            outcome = {"error": str(error)[:1000].encode(errors="replace").decode()}
        print(json.dumps(outcome), flush=True)


def _render(template: str, eos_token: str, messages: list[dict[str, str]]) -> str:
    prompt: str = _compile(template).render(
        messages=messages, eos_token=eos_token, add_generation_prompt=True, raise_exception=_raise
    )
    if len(prompt.encode()) > MAX_PROMPT_LENGTH:
        raise ValueError(f"the prompt is over {MAX_PROMPT_LENGTH // 2**20} MiB.")
    return prompt


def environment() -> Any:
    """With the options that models' templates are written for."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    return ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )


@cache
def _compile(template: str) -> Any:
    return environment().from_string(template)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


if __name__ == "__main__":
    main()
