"""The admin's sessions. One that a token opened lasts no longer than that token."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.backends import BaseBackend
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from dstackd.core.models import Token, User

SSO_SESSION_LIFE = timedelta(hours=12)  # The provider is not asked again meanwhile.

_TOKEN_KEY = "dstackd.token"
_NO_TOKEN = ""


class TokenBackend(BaseBackend):
    """Finds a session's user. It authenticates nobody, so nothing gets past the sign-in page's throttle."""

    def get_user(self, user_id: Any) -> User | None:
        return User.objects.filter(id=user_id, is_active=True).first()


@receiver(auth.user_logged_in)
def _bind_session(request: HttpRequest, user: User, **_: Any) -> None:
    token = user.presented_token
    request.session[_TOKEN_KEY] = str(token.id) if token else _NO_TOKEN
    request.session.set_expiry(None if token else timezone.now() + SSO_SESSION_LIFE)


def check_session(answer: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Middleware that ends a session whose token has expired or was revoked."""

    def middleware(request: HttpRequest) -> HttpResponse:
        if request.path.startswith(settings.SESSION_COOKIE_PATH) and request.user.is_authenticated:
            token_id = request.session.get(_TOKEN_KEY)  # None: an earlier release opened it.
            if token_id and (token := Token.objects.unexpired().filter(id=token_id).first()):
                request.user.presented_token = token
                token.note_use()
            elif token_id != _NO_TOKEN:
                auth.logout(request)
        return answer(request)

    return middleware
