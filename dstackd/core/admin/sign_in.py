from django.contrib.admin.forms import AdminAuthenticationForm
from django.forms import CharField, PasswordInput

from dstackd.core.admin.pages import site


class SignInForm(AdminAuthenticationForm):
    password = CharField(label="Token", widget=PasswordInput({"autocomplete": "current-password"}))

    error_messages = {
        **AdminAuthenticationForm.error_messages,
        "invalid_login": "That is not the name and token of an active global admin.",
    }


site.login_template = "admin/sign_in.html"
site.login_form = SignInForm
