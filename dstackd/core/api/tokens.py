from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.actions import tokens
from dstackd.core.api.paging import Moment
from dstackd.core.api.routes import Call, Routes
from dstackd.core.api.users import self_or_anyone_for_admins
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body
from dstackd.core.models import Token, User

routes = Routes()


class HolderBody(Body):
    username: str | None = None

    def holder(self, call: Call) -> User:
        return call.user if self.username is None else self_or_anyone_for_admins(call, self.username)


class CreateTokenBody(HolderBody):
    name: str
    expires_at: Moment | None = None


class RevokeTokensBody(Body):
    ids: Annotated[list[UUID], Field(max_length=MAX_LIST_ITEMS)]


class TokenReply(TypedDict):
    id: UUID
    username: str
    name: str
    created_at: datetime
    created_by: str | None
    expires_at: datetime | None
    expired: bool
    last_used_at: datetime | None
    current: bool


class NewTokenReply(TokenReply):
    token: str


class RevocationReply(TypedDict):
    still_working: list[TokenReply]


@routes.server("users/tokens/list")
def list_tokens(call: Call, body: HolderBody) -> list[TokenReply]:
    """List your tokens or, as a global admin, another user's."""
    return [_present(token, call) for token in body.holder(call).tokens.order_by("-created_at")]


@routes.server("users/tokens/create")
def create_token(call: Call, body: CreateTokenBody) -> NewTokenReply:
    """Make a token, which is shown only here and expires no later than the one that asks for it."""
    new = tokens.create_token(body.holder(call), body.name, expires_at=body.expires_at, actor=call.user)
    return {**_present(new.row, call), "token": new.secret}


@routes.server("users/tokens/revoke")
def revoke_tokens(call: Call, body: RevokeTokensBody) -> RevocationReply:
    """Revoke tokens, and list those that were made with them and still work."""
    survivors = tokens.revoke_tokens(body.ids, actor=call.user)
    return {"still_working": [_present(token, call) for token in survivors]}


def _present(token: Token, call: Call) -> TokenReply:
    return {
        "id": token.id,
        "username": token.user.name,
        "name": token.name,
        "created_at": token.created_at,
        "created_by": token.origin or None,
        "expires_at": token.expires_at,
        "expired": token.is_expired,
        "last_used_at": token.last_used_at,
        "current": token == call.user.presented_token,
    }
