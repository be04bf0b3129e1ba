"""The server's half of `dstack login`. The client keeps the cookie between `authorize` and `callback`."""

from datetime import timedelta
from typing import Annotated, cast

from django.http import JsonResponse
from django.utils import timezone
from pydantic import Field
from rest_framework.request import Request
from typing_extensions import TypedDict

from dstackd.core.actions.tokens import create_token
from dstackd.core.api.routes import Routes
from dstackd.core.api.users import UserWithCredentials, present_credentials
from dstackd.core.api.wire import Body
from dstackd.core.sso.flow import Flow, provider_host, redirect_uri, waiting_client_url

PROVIDER_NAME = "oidc"
LOGIN_TOKEN_NAME = "dstack login"
LOGIN_TOKEN_LIFE = timedelta(days=30)

routes = Routes()


class AuthorizeBody(Body):
    local_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    base_url: str | None = None


class ReturnBody(Body):
    code: Annotated[str, Field(max_length=8192)]
    state: str


class CallbackBody(ReturnBody):
    base_url: str | None = None


class ProviderReply(TypedDict):
    name: str
    enabled: bool


class AuthorizeReply(TypedDict):
    authorization_url: str


class NextRedirectReply(TypedDict):
    redirect_url: str | None


@routes.public("auth/list_providers")
def list_providers(request: Request) -> list[ProviderReply]:
    """List the providers of single sign-on."""
    return [{"name": PROVIDER_NAME, "enabled": provider_host() is not None}]


@routes.public(f"auth/{PROVIDER_NAME}/authorize")
def authorize(request: Request, body: AuthorizeBody) -> AuthorizeReply:
    """Begin a single sign-on: say where to send the browser, and set the cookie that `callback` needs."""
    flow = Flow(redirect_uri(request, body.base_url), local_port=body.local_port)
    response = JsonResponse(AuthorizeReply(authorization_url=flow.authorization_url()))
    flow.hand_over(request, response, path="/api/auth/")
    return cast(AuthorizeReply, response)  # The annotation describes its body.


@routes.public("auth/get_next_redirect")
def get_next_redirect(request: Request, body: ReturnBody) -> NextRedirectReply:
    """Say where `dstack login` waits for this code, if it began the sign-on."""
    return {"redirect_url": waiting_client_url(body.state, body.code)}


@routes.public(f"auth/{PROVIDER_NAME}/callback")
def callback(request: Request, body: CallbackBody) -> UserWithCredentials:
    """Finish a single sign-on, and make a token that lasts 30 days."""
    redirect_uri(request, body.base_url)  # Only checked: the flow knows the one that it began with.
    user = Flow.resume(request, body.state).finish(request, body.code, to="the client")
    new = create_token(user, LOGIN_TOKEN_NAME, expires_at=timezone.now() + LOGIN_TOKEN_LIFE, actor=user)
    return present_credentials(user, new.secret, new.row, is_owner=True)
