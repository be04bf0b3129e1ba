"""Puts a spec before each policy in turn. A policy may take seconds: hold no transaction."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from django.conf import settings
from pydantic import ValidationError

from dstackd.core.documents import load_json
from dstackd.core.errors import CannotStart, MalformedDocument, Refused
from dstackd.core.models import Project, User
from dstackd.core.policies.interface import Kind, Policy, PolicyFailure, Proposal
from dstackd.core.policies.isolation import call_policy
from dstackd.core.policies.registry import policies_in_use
from dstackd.core.specs.base import Spec
from dstackd.core.specs.problems import describe_error
from dstackd.core.text import as_sentences, quoted, storable

SpecT = TypeVar("SpecT", bound=Spec)

logger = logging.getLogger(__name__)


@contextmanager
def under_policies(
    kind: Kind, spec: SpecT, project: Project, user: User, *, edited: Sequence[str] | None = None
) -> Iterator[SpecT]:
    """Give the spec as the policies want it, which is `spec` itself if they change nothing.

    Admit it inside the block: a refusal may be about a field that its user never wrote, and then says so.
    A stored spec has the policies' changes already. For an edit of one, `edited` names the fields of its
    configuration that are new, and changes to any other are dropped.
    """
    try:
        policies = policies_in_use()
    except CannotStart as error:
        raise Refused(f"No {kind} can be applied. {error}") from None
    changed_by = []
    for name, policy in policies.items():
        proposal = Proposal(kind, user.name, project.name, spec.model_dump(mode="json"))
        ruled = _ask(name, policy, proposal, type(spec))
        if edited is not None:
            ruled = _with_fields_of(ruled, spec, edited)
        if ruled.model_dump(mode="json") != spec.model_dump(mode="json"):
            spec = ruled
            changed_by.append(name)
    try:
        yield spec
    except Refused as error:
        if changed_by:
            error.args = (as_sentences(str(error), f"The {kind} was changed by policy {quoted(changed_by)}"),)
        raise


def _ask(name: str, policy: Policy, proposal: Proposal, model: type[SpecT]) -> SpecT:
    try:
        result = call_policy(policy, proposal)
        return _read_spec(proposal.spec if result is None else result, model)
    except Refused as error:
        raise Refused(
            as_sentences(f"Policy '{name}' refuses the {proposal.kind}", storable(str(error)))
        ) from None
    except PolicyFailure as failure:
        logger.warning("Policy %r failed on a %s: %s", name, proposal.kind, failure)
        raise Refused(
            f"Policy '{name}' failed: {failure}. The {proposal.kind} is not applied. "
            "Try again, or tell the server's operator."
        ) from None


def _read_spec(result: object, model: type[SpecT]) -> SpecT:
    """Through JSON, so that it meets the limits of a request."""
    try:
        text = json.dumps(result).encode()
        if len(text) > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
            raise PolicyFailure("its spec is larger than a request may be")
        return model.model_validate(load_json(text))
    except ValidationError as error:
        raise PolicyFailure(f"its spec is not valid ({storable(describe_error(error))})") from None
    except (TypeError, ValueError, RecursionError, MalformedDocument):
        raise PolicyFailure("its spec is not JSON, or is beyond the limits of a request") from None


def _with_fields_of(ruled: SpecT, spec: SpecT, names: Sequence[str]) -> SpecT:
    fields, changed = spec.model_dump(mode="json"), ruled.model_dump(mode="json")["configuration"]
    fields["configuration"] |= {name: changed[name] for name in names}
    return spec.model_validate(fields)
