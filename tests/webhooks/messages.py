"""The two ends of a message: its event, and the receiver's check."""

import base64
import hmac

from dstackd.core.changes import atomic_changes


def record(subject, *messages):
    with atomic_changes() as changes:
        for message in messages:
            changes.record(message, subject)


def is_signed(posted, secret):
    """As a receiver checks it."""
    key = base64.b64decode(secret.removeprefix("whsec_"))
    signed = f"{posted.headers['webhook-id']}.{posted.headers['webhook-timestamp']}.".encode() + posted.body
    expected = "v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    return expected in posted.headers["webhook-signature"].split()
