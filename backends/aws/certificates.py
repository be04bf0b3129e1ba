"""Certificates that AWS Certificate Manager keeps. The server only reads them."""

import re

from backends.aws.api import Api
from backends.aws.failures import Rejected
from backends.errors import Fatal
from backends.protocol import Json

_ARN = re.compile(r"arn:aws[-a-z]*:acm:(?P<region>[-a-z0-9]{1,40}):[0-9]{12}:certificate/[-0-9a-zA-Z]{1,64}")


def check_certificate(api: Api, region: str, arn: str, domain: str | None) -> None:
    certificate = _describe(api, region, arn)
    if (status := certificate["Status"]) != "ISSUED":
        raise Fatal(f"The certificate {arn} is {status}, not ISSUED. Validate it in ACM, or name another.")
    names = [name.lower() for name in certificate.get("SubjectAlternativeNames", ())]
    if domain and (wanted := f"*.{domain.lower().removesuffix('.')}") not in names:
        raise Fatal(
            f"The certificate {arn} covers {', '.join(names[:10])}, and not {wanted}. "
            "Name one that does, or change `domain`."
        )


def _describe(api: Api, region: str, arn: str) -> Json:
    if (parts := _ARN.fullmatch(arn)) is None:
        raise Fatal(
            f"{arn[:120]!r} is not the ARN of an ACM certificate. "
            "Write one such as `arn:aws:acm:REGION:ACCOUNT:certificate/ID`."
        )
    if parts["region"] != region:
        raise Fatal(f"The certificate {arn} is not in the gateway's region. Name one in {region}.")
    try:
        certificate: Json = api.call(region, "acm:DescribeCertificate", CertificateArn=arn)["Certificate"]
    except Rejected as error:
        if error.code == "ResourceNotFoundException":
            raise Fatal(f"The backend's AWS account has no certificate {arn}. Check the ARN.") from None
        raise
    return certificate
