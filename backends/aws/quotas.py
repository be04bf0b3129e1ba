"""The account's limits on vCPUs."""

import re
from functools import partial

from backends.aws.api import Api
from backends.aws.failures import Rejected
from backends.errors import BackendError, NotAllowed

# For on-demand and for spot, by the letters that a type's name starts with.
_CODES = {
    **dict.fromkeys([*"acdhimrtz", "im", "is"], ("L-1216C47A", "L-34B43A08")),
    **dict.fromkeys(["g", "gr", "vt"], ("L-DB2E81BA", "L-3819A6DF")),
    "p": ("L-417A185B", "L-7212CCBC"),
}


def quota_code(instance_type: str, *, spot: bool) -> str | None:
    codes = _CODES.get(re.split(r"[^a-z]", instance_type, maxsplit=1)[0])
    return codes[spot] if codes else None


def read_quota(api: Api, region: str, code: str) -> float:
    answer = api.call(region, "servicequotas:GetServiceQuota", ServiceCode="ec2", QuotaCode=code)
    return float(answer["Quota"]["Value"])


def known_quotas(api: Api, region: str, codes: set[str]) -> dict[str, float]:
    """Those that can be read. A launch finds out about the others."""

    def fetch(code: str) -> float | None:
        try:
            return read_quota(api, region, code)
        except (NotAllowed, Rejected):
            return None

    known = {}
    for code in sorted(codes):
        try:
            limit = api.memo.get(("quota", region, code), partial(fetch, code))
        except BackendError:  # Each of the rest might take as long to fail.
            break
        if limit is not None:
            known[code] = limit
    return known
