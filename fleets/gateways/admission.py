"""Refuses a gateway that cannot work."""

import re

from backends.calls import backend_of, calling
from backends.capabilities import Balancers, Gateways
from backends.errors import BackendError
from backends.matching import is_among
from backends.models import Account
from backends.registry import BackendNotAvailable
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.text import quoted
from fleets.gateways.domains import read_domain
from fleets.specs.gateway import AcmCertificate, GatewayConfiguration, GcpCertificate

_WORD = re.compile(r"[A-Za-z0-9.-]{1,64}")  # They end up in host names and URLs.


def admit_gateway(wanted: GatewayConfiguration, project: Project) -> Account:
    """It may ask the provider about the certificate: hold no transaction."""
    _check_fields(wanted)
    domain = None if wanted.domain is None else read_domain(wanted.domain, project.name)
    account = project.accounts.existing().filter(name=wanted.backend).first()
    if account is None:
        raise BackendNotAvailable(
            f"Project '{project}' has no backend '{wanted.backend}'. Configure it first."
        )
    try:
        _check_with_backend(wanted, account, domain)
    except BackendError as error:
        raise Refused(str(error)) from None
    return account


def _check_fields(wanted: GatewayConfiguration) -> None:
    if wanted.name is not None:
        RESOURCE_NAME.check("gateway", wanted.name)
    for field, word in (("region", wanted.region), ("instance_type", wanted.instance_type)):
        if word is not None and (not _WORD.fullmatch(word) or (field == "region" and "." in word)):
            raise Refused(f"'{word[:80]}' cannot be a gateway's `{field}`. Write it as its provider does.")
    if (wanted.replicas or 1) > 1:
        raise Refused("A gateway has one machine on this server. Remove `replicas`.")
    if isinstance(wanted.certificate, GcpCertificate):
        raise Refused(
            "A `certificate` of the type `gcp-cm` is not supported by this server. Use `lets-encrypt`."
        )
    is_balanced = isinstance(wanted.certificate, AcmCertificate)
    if wanted.load_balancer and not is_balanced:
        raise Refused("A `load_balancer` comes only with a `certificate` of the type `acm`. Remove it.")
    if wanted.certificate and not is_balanced and not wanted.public_ip:
        raise Refused(
            "A `lets-encrypt` certificate needs `public_ip`, as the authority must reach the gateway. "
            "Set `certificate` to null, or to one of the type `acm`."
        )


def _check_with_backend(wanted: GatewayConfiguration, account: Account, domain: str | None) -> None:
    backend = backend_of(account)
    if not isinstance(backend, Gateways):
        raise Refused(f"The backend '{account}' has no gateways. Use 'aws' or 'gcp'.")
    if (regions := backend.config.regions) and not is_among(wanted.region, regions):
        raise Refused(f"The backend '{account}' has no region '{wanted.region}'. It has {quoted(regions)}.")
    backend.check_tags(wanted.tags or {})
    if isinstance(wanted.certificate, AcmCertificate):
        if not isinstance(backend, Balancers):
            raise Refused(f"The backend '{account}' takes no `certificate` of the type `acm`. Use 'aws'.")
        with calling(account):
            backend.check_certificate(wanted.region.lower(), wanted.certificate.arn, domain)
