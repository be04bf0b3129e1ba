"""AWS's protocols: reading requests, checking their signatures, and writing answers."""

import json
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from moto.core.parse import PROTOCOL_PARSERS
from moto.core.responses import ActionContext, ActionResult
from moto.core.serialize import get_serializer_class
from moto.core.utils import get_service_model
from moto.ec2.responses import EC2Response

from tests.standins.clouds.base import Response

_SIGNED = re.compile(
    r"Credential=(?P<key>[^/]+)/\d+/(?P<region>[^/]+)/(?P<service>[^/]+)/aws4_request, "
    r"SignedHeaders=(?P<headers>[^,]+), Signature=(?P<signature>\w+)"
)
_JSON_SERVICES = ("servicequotas", "acm")
_SDK_NAMES = {"elasticloadbalancing": "elbv2"}


class Refusal(Exception):
    def __init__(self, code, message, status=400):
        self.code, self.message, self.status = code, message, status


@dataclass(frozen=True)
class Call:
    service: str  # As IAM names it.
    region: str
    operation: str
    params: dict

    @property
    def action(self):
        return f"{self.service}:{self.operation}"

    @property
    def filters(self):
        return {it["Name"]: it.get("Values", []) for it in self.params.get("Filters", ())}

    def tags_for(self, resource_type):
        wanted = (
            it for it in self.params.get("TagSpecifications", ()) if it["ResourceType"] == resource_type
        )
        return {tag["Key"]: tag.get("Value", "") for it in wanted for tag in it["Tags"]}

    def selects(self, fields, tags=None):
        """Whether the filters let through a thing with these `fields`, which are all that one can name."""
        for name, patterns in self.filters.items():
            if name not in fields and not name.startswith("tag:"):
                raise Refusal("InvalidParameterValue", f"The filter '{name}' is invalid")
            value = fields[name] if name in fields else (tags or {}).get(name.removeprefix("tag:"))
            if value is None or not any(fnmatchcase(value, pattern) for pattern in patterns):
                return False
        return True


def read_call(request):
    signed = _SIGNED.search(request.headers["authorization"])
    service, region = signed["service"], signed["region"]
    if target := request.headers.get("x-amz-target"):
        return Call(service, region, target.partition(".")[2], json.loads(request.body))
    values = dict(parse_qsl(request.body.decode(), keep_blank_values=True))
    model = get_service_model(_SDK_NAMES.get(service, service))
    parser = PROTOCOL_PARSERS[model.protocol](model.operation_model(values["Action"]))
    return Call(service, region, values["Action"], parser.parse({"values": values}))


def is_signed_with(request, access_key, secret_key):
    signed = _SIGNED.search(request.headers["authorization"])
    headers = {name: request.headers[name] for name in signed["headers"].split(";")}
    copy = AWSRequest(request.method, f"http://{headers['host']}{request.path}", headers, request.body)
    copy.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(access_key, secret_key), signed["service"], signed["region"])
    expected = signer.signature(signer.string_to_sign(copy, signer.canonical_request(copy)), copy)
    return (signed["key"], signed["signature"]) == (access_key, expected)


def write_answer(call, result):
    """`result` is a dict in the SDK's terms, and may hold moto's objects."""
    if call.service in _JSON_SERVICES:
        return Response(200, json.dumps(result).encode())
    model = get_service_model(name := _SDK_NAMES.get(call.service, call.service))
    serializer = get_serializer_class(name, model.protocol)
    context = ActionContext(model, model.operation_model(call.operation), serializer, None)
    status, headers, body = ActionResult(result).execute_result(context)
    return Response(status, body.encode(), headers)


def write_refusal(call, refusal):
    if call.service in _JSON_SERVICES:
        return Response(
            refusal.status, json.dumps({"__type": refusal.code, "message": refusal.message}).encode()
        )
    error = f"<Error><Code>{refusal.code}</Code><Message>{escape(refusal.message)}</Message></Error>"
    if call.service == "ec2":
        body = f"<Response><Errors>{error}</Errors><RequestID>0</RequestID></Response>"
    else:
        body = f"<ErrorResponse>{error}<RequestId>0</RequestId></ErrorResponse>"
    return Response(refusal.status, body.encode())


def ask_moto(account_id, call):
    """Return what moto's own handler makes of an EC2 call."""
    handler = EC2Response()
    handler.current_account, handler.region, handler.partition = account_id, call.region, "aws"
    handler.params, handler.uri_match = call.params, {}
    return getattr(handler, snake_case(call.operation))().result


def snake_case(operation):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", operation).lower()


def tag_list(tags):
    return [{"Key": key, "Value": value} for key, value in tags.items()]
