"""The ways into the admin: a name with a token, and single sign-on."""

import secrets
from datetime import timedelta

from django import forms
from django.conf import settings
from django.contrib import auth
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_GET

from dstackd.core.actions.sign_ins import Throttled, sign_in_with_token
from dstackd.core.admin.pages import page, render
from dstackd.core.client_addresses import client_address, network_of
from dstackd.core.errors import Refused
from dstackd.core.sso.calls import ProviderError, error_code
from dstackd.core.sso.flow import COOKIE_NAME, Flow, provider_host, redirect_uri, waiting_client_url

# A browser that has signed in under a name has a count of failures to itself, whoever shares its address.
_BROWSER_COOKIE = "dstackd_browser"
_BROWSER_MEMORY = timedelta(days=365)
_MAX_NEXT_LENGTH = 2000  # It travels in a cookie.


class SignInForm(forms.Form):
    username = forms.CharField(
        label="Name",
        max_length=200,
        widget=forms.TextInput({"autocomplete": "username", "autocapitalize": "none", "autofocus": True}),
    )
    password = forms.CharField(
        label="Token", widget=forms.PasswordInput({"autocomplete": "current-password"})
    )


def front_door(request: HttpRequest) -> HttpResponse:
    """Only a browser is sent on: `dstack login` takes the end of any redirects for the server's address."""
    if "text/html" in request.headers.get("Accept", ""):
        return HttpResponseRedirect(reverse("admin:index"))
    return HttpResponse(f"This is dstackd. Its console is at {reverse('admin:index')}\n", "text/plain")


@page("login/", "login", public=True)
@sensitive_post_parameters()
@never_cache
@csrf_protect
def sign_in(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return HttpResponseRedirect(_next_url(request)) if request.user.is_authenticated else _show(request)
    form = SignInForm(request.POST)
    if not form.is_valid():
        return _show(request, form)
    name, address = form.cleaned_data["username"], client_address(request)
    browser = request.get_signed_cookie(_BROWSER_COOKIE, None, salt=name, max_age=_BROWSER_MEMORY)
    try:
        source = browser or network_of(address)
        user = sign_in_with_token(name, form.cleaned_data["password"], address=address, source=source)
    except Refused as refusal:
        return _show(request, form, refusal)
    auth.login(request, user)
    response = HttpResponseRedirect(_next_url(request))
    response.set_signed_cookie(
        _BROWSER_COOKIE,
        browser or secrets.token_hex(16),
        salt=name,
        max_age=_BROWSER_MEMORY,
        path=reverse("admin:login"),
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Lax",
    )
    return response


@page("sso/", "sso", public=True)
@never_cache
@require_GET
def go_to_provider(request: HttpRequest) -> HttpResponse:
    flow = Flow(redirect_uri(request), next_url=_next_url(request))
    try:
        response = HttpResponseRedirect(flow.authorization_url())
    except Refused as refusal:
        return _show(request, refusal=refusal)
    flow.hand_over(request, response, path=reverse("admin:sso"))
    return response


@page("sso/callback/", "sso_callback", public=True)
@never_cache
@require_GET
def return_from_provider(request: HttpRequest) -> HttpResponse:
    state, code = request.GET.get("state", ""), request.GET.get("code", "")
    if client_url := waiting_client_url(state, code):
        return HttpResponseRedirect(client_url)
    try:
        flow = Flow.resume(request, state)
        if not code:
            raise ProviderError(f"sent you back with {error_code(request.GET.get('error'))}")
        auth.login(request, flow.finish(request, code, to="the admin"))
    except Refused as refusal:
        return _show(request, refusal=refusal)
    response = HttpResponseRedirect(flow.next_url or reverse("admin:index"))
    response.delete_cookie(COOKIE_NAME, path=reverse("admin:sso"))
    return response


def _next_url(request: HttpRequest) -> str:
    wanted = request.POST.get("next") or request.GET.get("next", "")
    is_here = wanted.startswith(home := reverse("admin:index"))
    return wanted if is_here and wanted.isprintable() and len(wanted) <= _MAX_NEXT_LENGTH else home


def _show(
    request: HttpRequest, form: SignInForm | None = None, refusal: Refused | None = None
) -> HttpResponse:
    response = render(
        request,
        "admin/sign_in.html",
        "Sign in",
        form=form or SignInForm(),
        refusal=refusal,
        next=_next_url(request),
        provider=provider_host(),
    )
    if isinstance(refusal, Throttled):
        response.status_code, response["Retry-After"] = 429, refusal.seconds
    return response
