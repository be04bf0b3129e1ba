"""One request through Nebius's SDK. Importing this module takes seconds, so `api.py` puts it off."""

import json
import os
from concurrent.futures import CancelledError
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from nebius.aio.channel import NoCredentials
from nebius.aio.idempotency import HEADER as IDEMPOTENCY_KEY
from nebius.aio.service_error import RequestError
from nebius.api.nebius.billing import v1 as billing
from nebius.api.nebius.capacity import v1 as capacity
from nebius.api.nebius.compute import v1 as compute
from nebius.api.nebius.iam import v1 as tokens
from nebius.api.nebius.iam import v2 as iam
from nebius.api.nebius.quotas import v1 as quotas
from nebius.api.nebius.vpc import v1 as vpc
from nebius.base.error import SDKError
from nebius.base.options import INSECURE
from nebius.base.resolver import Constant
from nebius.base.service_account.service_account import ServiceAccount
from nebius.sdk import SDK

from backends.errors import Unsure
from backends.nebius.failures import refusal
from backends.protocol import CALL_TIMEOUT, Json

_CLIENTS = {
    "CapacityBlockGroup": capacity.CapacityBlockGroupServiceClient,
    "Disk": compute.DiskServiceClient,
    "GpuCluster": compute.GpuClusterServiceClient,
    "Image": compute.ImageServiceClient,
    "Instance": compute.InstanceServiceClient,
    "InstanceOperation": lambda channel: compute.InstanceServiceClient(channel).operation_service(),
    "Platform": compute.PlatformServiceClient,
    "PricingPolicy": billing.PricingPolicyServiceClient,
    "Project": iam.ProjectServiceClient,
    "QuotaAllowance": quotas.QuotaAllowanceServiceClient,
    "Subnet": vpc.SubnetServiceClient,
    "Tenant": iam.TenantServiceClient,
}


class Sdk:
    """It holds no credentials, so all accounts share it. The SDK's own sign-in retries in the background."""

    def __init__(self, endpoint: str | None) -> None:
        is_plain = endpoint is not None and endpoint.startswith("http://")
        self._channel = SDK(
            credentials=NoCredentials(),
            resolver=Constant(urlsplit(endpoint).netloc or endpoint) if endpoint else None,
            options=[(INSECURE, is_plain), ("grpc.max_reconnect_backoff_ms", 5000)],
            max_free_channels_per_address=8,
            user_agent_prefix="dstackd",
        )

    def sign_in(self, service_account_id: str, public_key_id: str, key: RSAPrivateKey) -> Any:
        request = ServiceAccount(key, public_key_id, service_account_id).get_exchange_token_request()
        client = tokens.TokenExchangeServiceClient(self._channel)
        return _send(client, "Exchange", request, tokens.CreateTokenResponse, {})

    def call(self, service: str, method: str, request: Json, *, token: str, key: UUID | None) -> Any:
        """`request` is in protobuf's JSON form. A change answers with its operation, which nobody polls."""
        client = _CLIENTS[service](self._channel)
        signature = client.get_descriptor().methods_by_name[method]
        takes, gives = (
            compute.REGISTRY.message_class(it.full_name)
            for it in (signature.input_type, signature.output_type)
        )
        headers = {"authorization": f"Bearer {token}"} | ({IDEMPOTENCY_KEY: str(key)} if key else {})
        return _send(client, method, takes.from_json(json.dumps(request)), gives, headers)


def shared_sdk(endpoint: str | None) -> Sdk:
    return _sdk_of_process(endpoint, os.getpid())  # One that was inherited refuses to work.


@lru_cache(maxsize=1)
def _sdk_of_process(endpoint: str | None, _pid: int) -> Sdk:
    return Sdk(endpoint)


def _send(client: Any, method: str, message: Any, gives: Any, headers: dict[str, str]) -> Any:
    seconds = CALL_TIMEOUT.total_seconds()
    request = client.request(
        method,
        message,
        gives,
        metadata=list(headers.items()),
        retries=0,
        timeout=seconds,
        auth_timeout=seconds,
    )
    request.wait_for_ready = False  # Or a host that cannot be reached would look like one that is slow.
    try:
        answer = request.wait()
    except RequestError as error:
        raise refusal(error.status) from None
    except (SDKError, TimeoutError, CancelledError) as error:  # The time ran out between two of its steps.
        raise Unsure(f"Nebius gave no answer ({type(error).__name__}).") from None
    if answer is None:  # gRPC could not decode it.
        raise Unsure("The answer is not Nebius's.")
    return answer
