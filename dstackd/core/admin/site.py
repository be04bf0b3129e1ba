"""Django's default site, on which django-celery-beat registers its pages too."""

from django.contrib import admin
from django.contrib.admin.forms import AdminAuthenticationForm
from django.contrib.auth.models import Group
from django.forms import CharField, PasswordInput
from django_celery_beat.models import ClockedSchedule, SolarSchedule


class SignInForm(AdminAuthenticationForm):
    password = CharField(label="Token", widget=PasswordInput({"autocomplete": "current-password"}))

    error_messages = {
        **AdminAuthenticationForm.error_messages,
        "invalid_login": "That is not the name and token of an active global admin.",
    }


admin.site.site_header = admin.site.site_title = "dstackd"
admin.site.index_title = "Administration"
admin.site.site_url = None
admin.site.index_template = "admin/home.html"
admin.site.login_template = "admin/sign_in.html"
admin.site.login_form = SignInForm
# Roles take the place of groups, and no sweep follows the sun or runs only once.
admin.site.unregister([Group, ClockedSchedule, SolarSchedule])
