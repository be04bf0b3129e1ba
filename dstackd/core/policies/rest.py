"""dstack's REST plugin protocol: a service of the operator's own gives the verdict."""

import json
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings

from dstackd.core.documents import load_json
from dstackd.core.errors import MalformedDocument, Refused
from dstackd.core.outbound import Endpoint, NoAnswer, post_json
from dstackd.core.policies.interface import PolicyFailure, Proposal

# dstack leaves these out while they are null, since a service built on its older models refuses them.
_NEWER_FIELDS = {"run": ("groups", "nodes"), "gateway": ("default", "load_balancer")}


class PluginService:
    def __init__(self, url: str) -> None:
        Endpoint.parse(url)
        self._url = urlsplit(url)

    def __call__(self, proposal: Proposal) -> dict[str, Any]:
        path = f"{self._url.path.rstrip('/')}/apply_policies/on_{proposal.kind}_apply"
        request = {"user": proposal.user, "project": proposal.project, "spec": _as_sent(proposal)}
        try:
            answer = post_json(
                Endpoint.parse(self._url._replace(path=path).geturl()),
                json.dumps(request).encode(),
                time_limit=settings.PLUGIN_TIME_LIMIT,
                max_body_bytes=settings.DATA_UPLOAD_MAX_MEMORY_SIZE,
            )
        except NoAnswer as error:
            raise PolicyFailure(str(error)) from None
        if not 200 <= answer.status < 300:
            raise PolicyFailure(f"it answered with the status {answer.status}")
        return _read_verdict(answer.body)


def _as_sent(proposal: Proposal) -> dict[str, Any]:
    spec, newer = proposal.spec, _NEWER_FIELDS.get(proposal.kind, ())
    configuration = {
        name: value for name, value in spec["configuration"].items() if value is not None or name not in newer
    }
    return {name: spec[name] for name in spec.keys() - {"autocreated"}} | {"configuration": configuration}


def _read_verdict(body: bytes) -> dict[str, Any]:
    try:
        verdict = load_json(body)
    except MalformedDocument:
        raise PolicyFailure("its answer is not JSON, or is beyond the limits of a request") from None
    match verdict:
        case {"error": str(error)} if error:
            raise Refused(error)
        case {"spec": dict(spec)} if verdict.get("error") is None:
            return spec
    raise PolicyFailure("its answer needs a `spec`, or an `error` that is text")
