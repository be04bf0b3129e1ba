"""Django imports this package at start, and each of these modules registers its pages."""

from dstackd.core.admin import events, projects, site, users

__all__ = ["events", "projects", "site", "users"]
