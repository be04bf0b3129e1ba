"""A gateway's wildcard domain, and the hosts under it."""

import re

from dstackd.core.errors import Refused
from fleets.gateways.keeper.nginx_config import HOST

MAX_DOMAIN_LENGTH = 211  # With a dot and the longest name of a run, the 253 of DNS.

_PROJECT = re.compile(r"\$\{\{\s*run\.project_name\s*\}\}")


def read_domain(written: str, project_name: str) -> str:
    """Return it as services are to have it. Raises `Refused`."""
    domain = _PROJECT.sub(project_name, written).strip().removeprefix("*.").removesuffix(".").lower()
    if len(domain) > MAX_DOMAIN_LENGTH or not HOST.fullmatch(domain):
        raise Refused(
            f"'{domain[:300]}' cannot be a gateway's `domain`. Write a name such as `example.com`, of "
            f"at most {MAX_DOMAIN_LENGTH} letters, digits, '-' and '.', if need be in its `xn--` form."
        )
    return domain
