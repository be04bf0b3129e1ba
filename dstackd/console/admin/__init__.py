"""The pages that reach across apps."""

from django.contrib import admin
from django.contrib.auth.models import Group

from dstackd.console.admin import apply, home, offers, schedule

__all__ = ["apply", "home", "offers", "schedule"]

admin.site.unregister(Group)  # Roles take the place of groups.
