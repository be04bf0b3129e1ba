"""The only way to AWS: each request is paced, timed out, sent once, and fails with a typed error."""

import threading
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any
from uuid import UUID

import boto3
import botocore.session
from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader

from backends.aws.config import REGION_NAME, AccessKeyCreds, AwsConfig
from backends.aws.failures import SDK_ERRORS, translate
from backends.errors import Fatal
from backends.memo import Memo
from backends.pacing import RateLimit
from backends.protocol import CALL_TIMEOUT, Json

# AWS's default buckets, of which it keeps one for each account, region and action.
_READS = RateLimit(burst=100, per_second=20)
_WRITES = RateLimit(burst=50, per_second=5)
_LIMITS = {
    "ec2:RunInstances": RateLimit(burst=5, per_second=2),
    "ec2:TerminateInstances": RateLimit(burst=100, per_second=5),
    "ec2:CreateVolume": RateLimit(burst=100, per_second=5),
    "ec2:DeleteVolume": RateLimit(burst=100, per_second=5),
    "servicequotas:GetServiceQuota": RateLimit(burst=10, per_second=5),
    "acm:DescribeCertificate": RateLimit(burst=10, per_second=10),
}
# Load balancing has a bucket for each category of actions, and one for all of them.
_BALANCING = "elasticloadbalancing"
_BALANCING_LIMITS = {
    "all": RateLimit(burst=40, per_second=10),  # Reads have one of the same size, which never runs out first.
    "changes": RateLimit(burst=20, per_second=3),
    "heavy": RateLimit(burst=10, per_second=0.2),
}
_HEAVY_OPERATIONS = ("CreateLoadBalancer", "SetSubnets")
_SDK_NAMES = {"servicequotas": "service-quotas", _BALANCING: "elbv2"}
_PAGE_MARKS = {"NextToken": "NextToken", "NextMarker": "Marker"}  # In an answer, and in the next request.
_CLIENT_CONFIG = Config(
    connect_timeout=5,
    read_timeout=CALL_TIMEOUT.total_seconds(),
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=64,
    defaults_mode="standard",  # With "auto", which the server's own files may set, it asks for metadata.
)

_loader = create_loader()  # Reading EC2's description takes ten times as long as making a client from it.
_making_client = threading.Lock()  # Clients are thread-safe, but sessions and their loader are not.


class Api:
    """One account. An action is named as in an IAM policy."""

    def __init__(self, config: AwsConfig) -> None:
        self.config = config
        self.memo = Memo()
        self._lasting = Memo(timedelta.max)
        self._account_id: str | None = None

    def call(self, region: str, action: str, *, holder: UUID | None = None, **params: Any) -> Json:
        if self._account_id is None:
            self._account_id = self.memo.get(("identity", region), lambda: self.identify(region))["Account"]
        return self._send(self._account_id, region, action, holder, params)

    def items(self, region: str, action: str, field: str, **params: Any) -> Iterator[Json]:
        """The list `field` of every page. A page may be empty and still not be the last."""
        while True:
            page = self.call(region, action, **params)
            yield from page.get(field, ())
            marks = {asked: page[given] for given, asked in _PAGE_MARKS.items() if page.get(given)}
            if not marks:
                return
            params |= marks

    def identify(self, region: str) -> Json:
        """Whose credentials these are. It needs no permission."""
        identity = self._send("unknown", region, "sts:GetCallerIdentity", None, {})
        self._account_id = identity["Account"]
        return identity

    def warm_up(self, region: str) -> None:
        """The clients of other regions are then cheap."""
        try:
            for service in ("sts", "ec2"):
                self._client(service, region)
        except SDK_ERRORS as error:
            raise translate(error, "making a client") from None

    def _send(self, account: str, region: str, action: str, holder: UUID | None, params: Json) -> Json:
        if not REGION_NAME.fullmatch(region):  # It becomes part of a host name.
            raise Fatal(f"{region[:40]!r} is not the name of an AWS region. Write one such as `us-east-1`.")
        service, _, operation = action.partition(":")
        try:
            client = self._client(service, region)
            for bucket, limit in _buckets_of(action).items():
                limit.wait_for_turn(f"aws:{account}:{region}:{bucket}", holder=holder)
            answer: Json = getattr(client, xform_name(operation))(**params)
        except SDK_ERRORS as error:
            raise translate(error, f"{action} in {region}") from None
        return answer

    def _client(self, service: str, region: str) -> Any:
        return self._lasting.get((service, region), lambda: self._make_client(service, region))

    def _make_client(self, service: str, region: str) -> Any:
        session = self._lasting.get("session", self._make_session)
        with _making_client:
            return session.client(_SDK_NAMES.get(service, service), region, config=_CLIENT_CONFIG)

    def _make_session(self) -> Any:
        core, creds = botocore.session.Session(), self.config.creds
        if isinstance(creds, AccessKeyCreds):
            core.set_credentials(creds.access_key, creds.secret_key)
        session = boto3.Session(botocore_session=core)
        core.register_component("data_loader", _loader)
        if session.get_credentials() is None:  # A client made now would never look for them again.
            raise NoCredentialsError
        return session


def _buckets_of(action: str) -> dict[str, RateLimit]:
    service, _, operation = action.partition(":")
    is_read = operation.startswith(("Describe", "Get"))
    if service != _BALANCING:
        return {action: _LIMITS.get(action, _READS if is_read else _WRITES)}
    own = [] if is_read else ["heavy" if operation in _HEAVY_OPERATIONS else "changes"]
    return {f"{service}:{name}": _BALANCING_LIMITS[name] for name in (*own, "all")}


def where(conditions: Mapping[str, str | list[str]]) -> list[Json]:
    """EC2's `Filters`. Each must hold, with any of its values."""
    return [
        {"Name": name, "Values": [values] if isinstance(values, str) else values}
        for name, values in conditions.items()
    ]
