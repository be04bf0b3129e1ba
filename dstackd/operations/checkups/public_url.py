"""The doctor's check of the address that users call, through whatever proxy stands there."""

import http.client
import ssl
import time
from collections.abc import Iterator
from contextlib import closing
from urllib.parse import urlsplit

from django.conf import settings

from dstackd.monitoring.health import Check

TIMEOUT_SECONDS = 10
MIN_CERTIFICATE_DAYS = 7


def check_public_urls() -> Iterator[Check]:
    if not settings.CSRF_TRUSTED_ORIGINS:
        yield Check("public URL", True, "None is set. Behind a TLS proxy, set DSTACKD_PUBLIC_URL.")
    for origin in settings.CSRF_TRUSTED_ORIGINS:
        try:
            is_ok, detail = _examine(origin)
        except ssl.SSLCertVerificationError as error:
            cause = error.verify_message.rstrip(".")
            way_out = "Replace it, or name a private authority in SSL_CERT_FILE."
            is_ok, detail = False, f"has a certificate that is not accepted: {cause}. {way_out}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error)
            is_ok, detail = False, f"cannot be reached from here: {cause}. Check its name and the proxy."
        yield Check("public URL", is_ok, f"{origin} {detail}")


def _examine(origin: str) -> tuple[bool, str]:
    status, _, days_left = _get(origin, "/healthcheck")
    if status != 200:
        return False, f"answers {status} to /healthcheck. Point the proxy at a running `dstackd web`."
    if days_left is None:
        return True, "answers, but without TLS, so tokens travel in the clear."
    if _get(origin, "/admin/login/")[1].endswith("/admin/login/"):
        return False, "redirects the admin to itself. Have the proxy send X-Forwarded-Proto."
    if days_left < MIN_CERTIFICATE_DAYS:
        return False, f"has a certificate that expires within {MIN_CERTIFICATE_DAYS} days. Renew it."
    return True, f"answers, and its certificate lasts {days_left:.0f} more days."


def _get(origin: str, path: str) -> tuple[int, str, float | None]:
    """The status, where it redirects to, and the certificate's days."""
    url = urlsplit(origin)
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with closing(kind(url.netloc, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", path)
        days_left = None
        if isinstance(connection.sock, ssl.SSLSocket) and (certificate := connection.sock.getpeercert()):
            days_left = (ssl.cert_time_to_seconds(str(certificate["notAfter"])) - time.time()) / 86400
        response = connection.getresponse()
        return response.status, response.headers.get("Location", ""), days_left
