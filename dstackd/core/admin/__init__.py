"""Django imports this package at start, and each of these modules registers its pages."""

from dstackd.core.admin import events, members, projects, secrets, sign_in, tokens, users

__all__ = ["events", "members", "projects", "secrets", "sign_in", "tokens", "users"]
