"""Limits on the requests that reach a service. They end up in nginx's configuration, hence the patterns."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dstackd.core.specs.base import Spec, require_distinct
from dstackd.core.specs.scalars import matching
from dstackd.core.specs.unions import tagged

_NGINX_MAX_INTEGER = 2**63 - 1


class AddressKey(Spec):
    type: Literal["ip_address"] = "ip_address"


class HeaderKey(Spec):
    type: Literal["header"] = "header"
    header: Annotated[
        str, matching(r"[A-Za-z0-9_-]{1,500}", "A header's name is 1 to 500 letters, digits, `_` and `-`")
    ]


RateLimitKey = Annotated[
    AddressKey | HeaderKey, tagged("type", {"ip_address": AddressKey, "header": HeaderKey})
]


class RateLimit(Spec):
    """Requests under `prefix` are counted apart for each value of `key`."""

    prefix: Annotated[
        str,
        Field(max_length=4094),
        matching(r"/[^\s\\{}]*", "Write a path that starts with `/`, without spaces, braces or backslashes"),
    ] = "/"
    key: RateLimitKey = AddressKey.model_construct()
    # nginx counts whole requests per minute.
    rps: Annotated[float, Field(ge=1 / 60, le=_NGINX_MAX_INTEGER // 60)]
    burst: Annotated[int, Field(ge=0, le=_NGINX_MAX_INTEGER)] = 0


def _one_for_each_prefix(limits: list[RateLimit]) -> list[RateLimit]:
    require_distinct((limit.prefix for limit in limits), field="prefix")
    return limits


RateLimits = Annotated[list[RateLimit], AfterValidator(_one_for_each_prefix)]
