"""Calls in threads of their own, so that a region that hangs holds up no other. They get no database."""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from backends.errors import BackendError

T = TypeVar("T")


@dataclass(frozen=True)
class Answers(Generic[T]):
    """Both are by region."""

    results: Mapping[str, T]
    errors: Mapping[str, BackendError]

    def require_any(self) -> None:
        if not self.results:
            self.require_all()

    def require_all(self) -> None:
        for error in self.errors.values():
            raise error


def start(call: Callable[[], T]) -> Future[T]:
    """Its thread does not keep the process from ending."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:  # noqa: BLE001  # It is raised again for whoever waits.
            answer.set_exception(error)

    threading.Thread(target=run, name="call", daemon=True).start()
    return answer


def start_each(regions: Iterable[str], ask: Callable[[str], T]) -> dict[str, Future[T]]:
    return {region: start(partial(ask, region)) for region in regions}


def ask_each(regions: Iterable[str], ask: Callable[[str], T]) -> Answers[T]:
    results, errors = {}, {}
    for region, answer in start_each(regions, ask).items():
        try:
            results[region] = answer.result()
        except BackendError as error:
            errors[region] = error
    return Answers(results, errors)


def gather(regions: Iterable[str], ask: Callable[[str], list[T]]) -> tuple[list[T], dict[str, str]]:
    """All that the regions answer, and why the others do not. Fails if none does."""
    answers = ask_each(regions, ask)
    answers.require_any()
    found = [each for in_region in answers.results.values() for each in in_region]
    return found, {region: str(error) for region, error in answers.errors.items()}
