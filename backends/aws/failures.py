"""What botocore raises, as the errors of `backends.errors`."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions
from botocore.parsers import ResponseParserError

from backends.errors import BackendError, Fatal, NoCapacity, NotAllowed, OverQuota, Throttled, Unsure

SDK_ERRORS = (exceptions.ClientError, exceptions.BotoCoreError, ResponseParserError)

_CODES: dict[type[BackendError], str] = {
    NoCapacity: """
        InsufficientCapacity InsufficientFreeAddressesInSubnet InsufficientHostCapacity
        InsufficientInstanceCapacity InsufficientReservedInstanceCapacity InsufficientVolumeCapacity
        ReservationCapacityExceeded SpotMaxPriceTooLow UnfulfillableCapacity Unsupported
    """,
    NotAllowed: """
        AccessDenied AccessDeniedException AuthFailure Blocked ExpiredToken ExpiredTokenException
        IncompleteSignature InvalidClientTokenId InvalidSignatureException OptInRequired PendingVerification
        RequestExpired SignatureDoesNotMatch UnauthorizedOperation UnrecognizedClientException
    """,
    OverQuota: """
        MaxIOPSLimitExceeded MaxSpotInstanceCountExceeded TooManyListeners TooManyLoadBalancers
        TooManyTargetGroups TooManyTargets
    """,
    Throttled: """
        RequestLimitExceeded RequestResourceCountExceeded RequestThrottled Throttling ThrottlingException
        TooManyRequestsException
    """,
}
_KINDS = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
_NO_CREDENTIALS = (
    exceptions.CredentialRetrievalError,
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)
_NEVER_CONNECTED = (
    exceptions.ConnectTimeoutError,
    exceptions.EndpointConnectionError,
    exceptions.ProxyConnectionError,
)


class Rejected(Fatal):
    """AWS has refused the request itself. Some of its codes mean that the work is done already."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Unusable(Fatal):
    """AWS has answered, and the region lacks what the configuration needs."""


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if error.code not in codes:
            raise


@contextmanager
def too_early_on(*codes: str) -> Iterator[None]:
    """For refusals that pass by themselves, as when one part of AWS has not heard of what another made."""
    try:
        yield
    except Rejected as error:
        if error.code in codes:
            raise Throttled(str(error)) from None
        raise


def translate(error: Exception, call: str) -> BackendError:
    """`call` names the action and the region. Only AWS's own words are quoted, as botocore's hold headers."""
    cause = type(error).__name__
    if isinstance(error, exceptions.ClientError):
        return _translate_answer(error, call)
    if isinstance(error, _NO_CREDENTIALS):
        return NotAllowed(
            f"The server has no AWS credentials of its own ({cause}). Give it some, or use an `access_key`."
        )
    if isinstance(error, _NEVER_CONNECTED):
        return Fatal(f"AWS cannot be reached for {call} ({cause}). Check the server's network.")
    if isinstance(error, exceptions.SSLError) and _is_about_certificate(error.kwargs["error"]):
        return Fatal(f"AWS's certificate was not trusted for {call}. Check the server's proxy and clock.")
    if isinstance(error, exceptions.ParamValidationError | exceptions.ProfileNotFound):
        return Fatal(f"{call} could not be sent: {' '.join(str(error).split())[:300]}")
    if isinstance(error, exceptions.ConfigParseError):
        return Fatal("The server's own AWS configuration file cannot be parsed. Correct it.")
    return Unsure(f"AWS gave no whole answer to {call} ({cause}).")


def _is_about_certificate(error: Exception) -> bool:
    return any(isinstance(it, ssl.SSLCertVerificationError) for it in error.args)


def _translate_answer(error: exceptions.ClientError, call: str) -> BackendError:
    details, status = error.response.get("Error", {}), error.response["ResponseMetadata"]["HTTPStatusCode"]
    code = str(details.get("Code") or status).removeprefix("Client.").removeprefix("Server.")
    # Later lines can repeat the signed request, with its session token.
    words = str(details.get("Message") or "").partition("\n")[0].partition(" Encoded authorization")[0]
    message = f"AWS answered {call} with {code}: {words[:400]}".removesuffix(": ")
    # The code decides before the status: a shortage comes as a 500, and throttling as a 503.
    if kind := _KINDS.get(code.partition(".")[0]):
        return kind(message)
    if code.endswith("LimitExceeded"):
        return OverQuota(message)
    if status >= 500 or status == 408:
        return Unsure(message)
    if kind := {401: NotAllowed, 403: NotAllowed, 429: Throttled}.get(status):
        return kind(message)
    return Rejected(message, code)
