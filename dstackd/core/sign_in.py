from typing import Any

from django.contrib.auth.backends import BaseBackend
from django.http import HttpRequest

from dstackd.core.models import Token, User


class TokenBackend(BaseBackend):
    """Signs a user in to the admin, with one of their tokens for a password."""

    def authenticate(self, request: HttpRequest | None, **credentials: Any) -> User | None:
        user = Token.holder_of(credentials.get("password", "").strip())
        return user if user is not None and user.name == credentials.get("username") else None

    def get_user(self, user_id: Any) -> User | None:
        return User.objects.filter(id=user_id, is_active=True).first()
