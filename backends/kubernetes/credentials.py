"""What proves who calls a cluster. No private key is written to a disk."""

import base64
import json
import os
import re
import ssl
import subprocess
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from backends.errors import Fatal, NotAllowed
from backends.kubernetes.kubeconfig import Context, Endpoint, Plugin, read_file
from backends.protocol import CALL_TIMEOUT, Json
from dstackd.core.errors import Refused

TOKEN_FILE_READ_EVERY = timedelta(minutes=1)
RENEWED_EARLY_BY = timedelta(minutes=1)


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    key_pair: str = field(repr=False)  # A certificate and its key, as PEM.
    renew_at: datetime | None = field(default=None, compare=False)

    @property
    def are_due(self) -> bool:
        return self.renew_at is not None and self.renew_at <= datetime.now(UTC)

    @property
    def headers(self) -> dict[str, str]:
        if not re.fullmatch("[!-~]*", self.token):  # The HTTP library's own error would quote it.
            raise NotAllowed("The kubeconfig's token has a space or a character that no token has.")
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


def obtain_credentials(context: Context) -> Credentials:
    user = context.user
    certificate = _content(user.client_certificate_data, user.client_certificate)
    key_pair = certificate and f"{certificate}\n{_content(user.client_key_data, user.client_key)}"
    if user.token_file:
        token = _content("", user.token_file)
        return Credentials(token.strip(), key_pair, datetime.now(UTC) + TOKEN_FILE_READ_EVERY)
    if user.exec and not (user.token or key_pair):
        return _ask_plugin(user.exec, context.endpoint)
    return Credentials(user.token.strip(), key_pair)


def tls_options(endpoint: Endpoint, credentials: Credentials) -> dict[str, Any]:
    """For urllib3's pool."""
    # Not Python's default context, whose strictness refuses the authorities of many older clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if endpoint.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    elif authority := _authority(endpoint):
        try:
            tls.load_verify_locations(cadata=authority.encode("ascii", errors="ignore").decode())
        except (ssl.SSLError, ValueError):
            raise Fatal("The kubeconfig's certificate authority is no PEM certificate.") from None
    else:
        tls.load_default_certs()
    if credentials.key_pair:
        _load_key_pair(tls, credentials.key_pair)
    options = {"ssl_context": tls, "cert_reqs": tls.verify_mode}
    return options | ({"server_hostname": endpoint.tls_server_name} if endpoint.tls_server_name else {})


def _load_key_pair(tls: ssl.SSLContext, key_pair: str) -> None:
    """OpenSSL takes only a path, so it gets that of a file in memory."""
    with os.fdopen(os.memfd_create("client-key"), "wb", buffering=0) as file:
        file.write(key_pair.encode(errors="replace"))
        try:
            tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            raise NotAllowed(
                "The client certificate and its key do not match, or are not PEM without a passphrase."
            ) from None


def _authority(endpoint: Endpoint) -> str:
    return _content(endpoint.certificate_authority_data, endpoint.certificate_authority)


def _content(data: str, filename: str) -> str:
    try:
        content = read_file(Path(filename)) if filename and not data else base64.b64decode(data)
    except Refused as refusal:
        raise Fatal(f"The kubeconfig names a file. {refusal}") from None
    return content.decode(json.detect_encoding(content), errors="replace")  # Windows may have saved it.


def _ask_plugin(plugin: Plugin, endpoint: Endpoint) -> Credentials:
    subject = f"The kubeconfig's `exec` plugin {plugin.command}"
    try:
        result = subprocess.run(
            [plugin.command, *plugin.args],
            env=_environment(plugin, endpoint),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=CALL_TIMEOUT.total_seconds(),
        )
    except subprocess.TimeoutExpired:
        raise Fatal(f"{subject} gave no answer. It cannot ask for a login here.") from None
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", "its `env` is not valid")
        raise Fatal(f"{subject} cannot be run: {why}. Each of the server's machines needs it.") from None
    if result.returncode:
        last_words = " ".join(result.stderr.decode(errors="replace").split())[-300:]
        raise NotAllowed(f"{subject} exited with {result.returncode}. {last_words}".strip())
    try:
        return _read_status(json.loads(result.stdout)["status"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Fatal(f"{subject} printed no ExecCredential with a token or a client certificate.") from None


def _environment(plugin: Plugin, endpoint: Endpoint) -> dict[str, str]:
    spec: Json = {"interactive": False}
    if plugin.provide_cluster_info:
        spec["cluster"] = endpoint.model_dump(by_alias=True, exclude={"certificate_authority"})
        authority = _authority(endpoint).encode()
        spec["cluster"]["certificate-authority-data"] = base64.b64encode(authority).decode()
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DSTACKD_")}
    own = {variable.name: variable.value for variable in plugin.env}
    return inherited | own | {"KUBERNETES_EXEC_INFO": json.dumps(request)}


def _read_status(status: Json) -> Credentials:
    token, key_pair = status.get("token") or "", ""
    if not token or status.get("clientKeyData"):
        key_pair = "\n".join([status["clientCertificateData"], status["clientKeyData"]])
    expiry = status.get("expirationTimestamp")
    renew_at = datetime.fromisoformat(expiry).astimezone(UTC) - RENEWED_EARLY_BY if expiry else None
    return Credentials(token.strip(), key_pair, renew_at)
