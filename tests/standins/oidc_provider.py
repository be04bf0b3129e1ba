"""An OpenID provider: django-oauth-toolkit, which demands PKCE, with a sign-in page that believes anyone.

It runs as a script, being a Django project of its own: `oidc_provider.py SOCKET_FD FOLDER`.
"""

import json
import socket
import socketserver
import sys
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import django
from django.conf import settings
from django.http import HttpResponse, HttpResponseRedirect
from jwcrypto.jwk import JWK

SECRET = "a secret: with/odd+signs"
PAGE = """<!DOCTYPE html><form method="post">
<label>Subject <input name="sub"></label> <label>E-mail <input name="email"></label>
<input type="hidden" name="email_verified" value="true"><button>Enter</button></form>"""

people = {}
urlpatterns = []


def new_key():
    return JWK.generate(kty="RSA", size=2048).export_to_pem(private_key=True, password=None).decode()


def sign_in(request):
    from django.contrib.auth import get_user_model, login

    if request.method == "GET":
        return HttpResponse(PAGE)
    claims = request.POST.dict() | {"email_verified": json.loads(request.POST["email_verified"])}
    people[claims["sub"]] = claims
    login(request, get_user_model().objects.get_or_create(username=claims["sub"])[0])
    return HttpResponseRedirect(request.GET["next"])


def register(request):
    """Lets both clients, the one with a secret and the public one, send people back to a URL."""
    from oauth2_provider.models import Application

    for kind in ("confidential", "public"):
        fields = {
            "client_type": kind,
            "client_secret": SECRET,
            "hash_client_secret": False,
            "redirect_uris": request.POST["redirect_uri"],
            "authorization_grant_type": "authorization-code",
            "algorithm": "RS256",
            "skip_authorization": True,
        }
        Application.objects.update_or_create(client_id=kind, defaults=fields)
    return HttpResponse()


def rotate_key(request):
    from oauth2_provider.settings import oauth2_settings

    oauth2_settings.OIDC_RSA_PRIVATE_KEY = new_key()
    return HttpResponse()


def set_up(folder):
    apps = ["auth", "contenttypes", "oauth2_provider"]
    settings.configure(
        SECRET_KEY="test",
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        LOGIN_URL="/sign-in",
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "oauth2_provider"],
        MIGRATION_MODULES=dict.fromkeys(apps),
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
        TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/provider.db"}},
        OAUTH2_PROVIDER={
            "OIDC_ENABLED": True,
            "OIDC_RSA_PRIVATE_KEY": new_key(),
            "PKCE_REQUIRED": True,
            "SCOPES": {"openid": "", "email": ""},
            "OAUTH2_VALIDATOR_CLASS": f"{__name__}.Validator",
        },
    )
    django.setup()


class Server(socketserver.ThreadingMixIn, WSGIServer):
    """Threads, since a browser opens connections that it may never use."""


if __name__ == "__main__":
    set_up(sys.argv[2])

    from django.core.management import call_command
    from django.core.wsgi import get_wsgi_application
    from django.urls import include, path
    from oauth2_provider.oauth2_validators import OAuth2Validator

    class Validator(OAuth2Validator):
        def get_additional_claims(self, request):
            return people[request.user.username]

        def get_id_token_dictionary(self, token, token_handler, request):
            """Some providers keep the e-mail address for their userinfo endpoint."""
            claims, expiry = super().get_id_token_dictionary(token, token_handler, request)
            if claims["sub"].startswith("terse"):
                del claims["email"], claims["email_verified"]
            return claims, expiry

    urlpatterns += [
        path("o/", include("oauth2_provider.urls")),
        path("sign-in", sign_in),
        path("register", register),
        path("rotate-key", rotate_key),
    ]
    call_command("migrate", run_syncdb=True, verbosity=0, skip_checks=True)
    server = Server(("127.0.0.1", 0), WSGIRequestHandler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[1]))
    server.server_name, server.server_port = server.socket.getsockname()
    server.setup_environ()
    server.set_app(get_wsgi_application())
    server.serve_forever()
