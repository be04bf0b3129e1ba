"""A form's field for a private key. No page ever shows the key, yet a form that comes back still has it."""

from contextlib import suppress
from typing import Any

from cryptography.fernet import InvalidToken
from django import forms
from django.utils.html import format_html

from dstackd.core.encryption import decrypt, encrypt
from dstackd.core.errors import Refused
from dstackd.core.models import User
from fleets.specs.ssh import SshKey
from fleets.ssh.keys import read_ssh_key

MAX_KEY_LENGTH = 32 * 1024


class _KeyInput(forms.Textarea):
    """It comes back empty, beside the key in encrypted form. That is good only for the same user."""

    def __init__(self, user: User) -> None:
        super().__init__({"rows": 3, "spellcheck": "false", "autocomplete": "off"})
        self._label = f"key pasted by {user.id}\n"

    def value_from_datadict(self, data: Any, files: Any, name: str) -> str:
        if typed := data.get(name, "").strip():
            return str(typed)
        with suppress(InvalidToken, ValueError):
            if (kept := decrypt(data.get(f"{name}-kept", ""))).startswith(self._label):
                return kept.removeprefix(self._label)
        return ""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> Any:
        hint = (
            "Your key is kept. Paste another to replace it."
            if value
            else "-----BEGIN OPENSSH PRIVATE KEY-----"
        )
        box = super().render(name, "", (attrs or {}) | {"placeholder": hint}, renderer)
        kept = encrypt(self._label + value) if value else ""
        return format_html('{}<input type="hidden" name="{}-kept" value="{}">', box, name, kept)

    def use_required_attribute(self, initial: Any) -> bool:
        return False


class PrivateKeyField(forms.CharField):
    def __init__(self, user: User, **options: Any) -> None:
        super().__init__(widget=_KeyInput(user), max_length=MAX_KEY_LENGTH, **options)

    def clean(self, value: Any) -> SshKey | None:
        text = super().clean(value)
        try:
            return read_ssh_key(text) if text else None
        except Refused as refusal:
            raise forms.ValidationError(str(refusal)) from None
