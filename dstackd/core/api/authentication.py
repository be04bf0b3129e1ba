from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import NotAuthenticated, PermissionDenied
from rest_framework.request import Request

from dstackd.core.models import Token, User


class BearerAuthentication(BaseAuthentication):
    """No token is 401 and a bad one 403, as the client expects."""

    def authenticate(self, request: Request) -> tuple[User, str]:
        scheme, _, token = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise NotAuthenticated("Send a token, as the header `Authorization: Bearer <token>`.")
        user = Token.holder_of(token)
        if user is None or user.presented_token is None:
            raise PermissionDenied("The token is unknown, expired or revoked, or its user is inactive.")
        user.presented_token.note_use()
        return user, token

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"
