"""One cluster's API server."""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress

from backends.errors import (
    BackendError,
    Exists,
    Fatal,
    Missing,
    NotAllowed,
    OverQuota,
    Throttled,
    Unsure,
)
from backends.http import Answer, JsonApi
from backends.kubernetes.credentials import Credentials, obtain_credentials, tls_options
from backends.kubernetes.kubeconfig import Context
from backends.protocol import Json

PAGE_SIZE = 500
MAX_MESSAGE_LENGTH = 450

_LACKS_PERMISSION = re.compile(r'User ".*" cannot \w+ resource')
_LACKS_PATH = re.compile(r'User ".*" cannot \w+ path "(?!/version")')


class Api:
    def __init__(self, context: Context) -> None:
        self.title = f"the cluster '{context.name}'"
        self._context = context
        self._lock = threading.Lock()
        self._session: tuple[Credentials, JsonApi] | None = None

    def call(self, method: str, path: str, body: Json | None = None, **query: object) -> Json:
        answer = self._signed_in().call(method, path, body, **query)
        if answer.status == 401:  # A plugin or a file may have better credentials next time.
            self._session = None
        document = answer.json
        if answer.status < 300 and isinstance(document, dict) and document.keys() & {"kind", "gitVersion"}:
            return document
        raise self._failure(answer)

    def get(self, path: str) -> Json | None:
        with suppress(Missing):
            return self.call("GET", path)
        return None

    def items(self, path: str, **query: object) -> Iterator[Json]:
        position: dict[str, str] = {}
        while True:
            page = self.call("GET", path, None, limit=PAGE_SIZE, **query, **position)
            yield from page["items"] or ()
            if not (following := page["metadata"].get("continue")):
                return
            position = {"continue": following}

    def create(self, collection: str, manifest: Json) -> Json:
        """Return the object of that name, which an earlier call may have made."""
        try:
            return self.call("POST", collection, manifest)
        except Exists:
            if found := self.get(f"{collection}/{manifest['metadata']['name']}"):
                return found
            raise Throttled("Its predecessor has only just been deleted.") from None

    def delete(self, path: str) -> None:
        with suppress(Missing):
            self.call("DELETE", path)

    def _signed_in(self) -> JsonApi:
        with self._lock:  # One thread runs the plugin.
            session, endpoint = self._session, self._context.endpoint
            if session and not session[0].are_due:
                return session[1]
            credentials = obtain_credentials(self._context)
            if session and session[0] == credentials:
                http = session[1]
            else:
                tls = tls_options(endpoint, credentials)
                http = JsonApi(
                    f"Kubernetes at {endpoint.server}", endpoint.server, credentials.headers, **tls
                )
            self._session = credentials, http
            return http

    def _failure(self, answer: Answer) -> BackendError:
        status = answer.json
        if answer.status == 401:
            return NotAllowed(f"The credentials for {self.title} are wrong or have expired.")
        # A proxy's 404 must not pass for the cluster's word that a pod is gone.
        if not isinstance(status, dict) or status.get("kind") != "Status":
            error = Unsure if answer.status < 300 else Fatal
            return error(
                f"The `server` of {self.title} answered {answer.status}, and not as Kubernetes does."
            )
        reason, message = status.get("reason"), sentence(status.get("message", ""))
        if answer.status == 403 and "exceeded quota" in message:
            return OverQuota(message)
        if answer.status == 403 and 'User "system:anonymous"' in message:
            return NotAllowed(f"The kubeconfig has no credentials that {self.title} knows. Check its `user`.")
        if answer.status == 403 and _LACKS_PATH.search(message):
            return Fatal(f"The `server` of {self.title} has a path that leads to no API. {message}")
        if answer.status == 403 and _LACKS_PERMISSION.search(message):
            return NotAllowed(message)
        if reason in ("Conflict", "Expired"):  # Another writer was faster, or a list took too long.
            return Throttled(message)
        return {"NotFound": Missing, "AlreadyExists": Exists}.get(str(reason), Fatal)(message)


def sentence(*parts: object) -> str:
    """The cluster's own words, such as a reason and a message, in one line."""
    text = ": ".join(" ".join(str(part).split()) for part in parts if part)
    return text and text[:MAX_MESSAGE_LENGTH].rstrip(".") + "."
