"""gRPC on loopback. Messages are decoded by Nebius's own descriptors, and handled in their JSON form."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

# Or gRPC would restart its threads in each child that a test forks, and log about it there.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

import grpc
from nebius.api.nebius.compute.v1 import REGISTRY


@dataclass(frozen=True)
class Call:
    service: str  # Such as "nebius.compute.v1.InstanceService".
    method: str
    headers: dict
    body: dict

    @property
    def name(self):
        """Such as "Instance.Create"."""
        return f"{self.service.rpartition('.')[2].removesuffix('Service')}.{self.method}"

    @property
    def packed(self):
        """Without its spec, which is slow to encode."""
        body = {name: value for name, value in self.body.items() if name != "spec"}
        return {"@type": f"type.googleapis.com/{_signature(self.service, self.method)[0]}", **body}


class Refusal(Exception):
    """`detail` is one of `ServiceError`'s, by its name."""

    def __init__(self, code, message, **detail):
        self.code = grpc.StatusCode[code]
        error = {"@type": "type.googleapis.com/nebius.common.v1.ServiceError", "service": "compute", **detail}
        self.status = {"code": self.code.value[0], "message": message, "details": [error] if detail else []}


def invalid(field, message):
    violations = [{"field": field, "message": message}]
    return Refusal("INVALID_ARGUMENT", "Request is invalid", bad_request={"violations": violations})


def not_found(what):
    return Refusal("NOT_FOUND", f"{what} not found", resource_not_found={"resource_id": what})


def denied(what):
    return Refusal("PERMISSION_DENIED", "Permission denied", permission_denied={"resource_id": what})


def no_capacity():
    violations = [{"resource_type": "virtualMachine", "message": "VM schedule timeout", "requested": "1"}]
    return Refusal(
        "RESOURCE_EXHAUSTED", "Not enough resources", not_enough_resources={"violations": violations}
    )


def over_quota(quota, limit, requested):
    violations = [{"quota": quota, "limit": str(limit), "requested": str(requested)}]
    return Refusal("RESOURCE_EXHAUSTED", "Quota limit exceeded", quota_failure={"violations": violations})


class Server(grpc.GenericRpcHandler):
    """`answer` gives a message, a `Refusal`, or None for a connection that breaks."""

    def __init__(self, answer):
        self._answer = answer
        self._threads = ThreadPoolExecutor(64)
        self._server = grpc.server(self._threads, [self], options=[("grpc.so_reuseport", 0)])
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def start(self):
        self._server.start()

    def stop(self):
        self._server.stop(None)
        self._threads.shutdown(wait=False)

    def service(self, details):
        _, service, method = details.method.split("/")
        takes, gives = _signature(service, method)

        def handle(data, context):
            message = REGISTRY.message_class(takes).FromString(data)
            body = json.loads(message.to_json(preserving_proto_field_name=True))
            answer = self._answer(Call(service, method, dict(details.invocation_metadata), body))
            if answer is None:
                context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")
            if isinstance(answer, Refusal):
                status = _encoded("google.rpc.Status", answer.status)
                context.set_trailing_metadata([("grpc-status-details-bin", status)])
                context.abort(answer.code, answer.status["message"])
            return _encoded(gives, answer)

        return grpc.unary_unary_rpc_method_handler(handle)


def _signature(service, method):
    found = REGISTRY.service_descriptor(service).methods_by_name[method]
    return found.input_type.full_name, found.output_type.full_name


def _encoded(kind, message):
    """A page is the sum of its items, as protobuf merges messages that follow one another."""
    field = next((name for name in ("items", "operations") if name in message), None)
    parts = [{field: [item]} for item in message[field]] + [message | {field: []}] if field else [message]
    return b"".join(_encoded_text(kind, json.dumps(part)) for part in parts)


@lru_cache(maxsize=256)
def _encoded_text(kind, text):
    return REGISTRY.message_class(kind).from_json(text).SerializeToString()
