"""Private keys, as people keep them."""

from base64 import b64decode
from functools import lru_cache

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from pydantic import Field

from dstackd.core.errors import Refused
from dstackd.core.specs.base import Spec
from fleets.specs.ssh import SshKey

_TYPES = {"ed25519": Ed25519PrivateKey, "ecdsa": EllipticCurvePrivateKey, "rsa": RSAPrivateKey}
_HEADER_BYTES = 39  # Of an unencrypted key in OpenSSH's format. The public half follows, after its length.


class PrivateKey(Spec):
    type: str
    openssh: str = Field(repr=False)

    def __eq__(self, other: object) -> bool:
        """The text has random bytes, so one key is written differently each time."""
        return isinstance(other, PrivateKey) and self._public_half() == other._public_half()

    def __hash__(self) -> int:
        return hash(self._public_half())

    def _public_half(self) -> bytes:
        """Read off the text, since loading an RSA key is slow."""
        data = b64decode("".join(self.openssh.splitlines()[1:-1]))[_HEADER_BYTES:]
        return data[4 : 4 + int.from_bytes(data[:4], "big")]


@lru_cache(maxsize=16)  # Checking an RSA key takes a tenth of a second, and a rack's hosts share one.
def read_private_key(text: str) -> PrivateKey:
    """Accept OpenSSH, PEM and PKCS#8. A `ValueError` completes "the key ...", and never quotes it."""
    data = "\n".join(text.removeprefix("\ufeff").strip().splitlines()).encode()
    load = (
        serialization.load_ssh_private_key if b"BEGIN OPENSSH" in data else serialization.load_pem_private_key
    )
    try:
        key = load(data, password=None)
        for name, kind in _TYPES.items():
            if isinstance(key, kind):
                form = (
                    serialization.Encoding.PEM,
                    serialization.PrivateFormat.OpenSSH,
                    serialization.NoEncryption(),
                )
                return PrivateKey(type=name, openssh=key.private_bytes(*form).decode())
    except (TypeError, ValueError, UnsupportedAlgorithm, NotImplementedError) as error:
        if isinstance(error, TypeError) or "password" in str(error):
            raise ValueError(
                "is encrypted. Use a key without a passphrase: the server keeps it encrypted"
            ) from None
    raise ValueError("is not an Ed25519, ECDSA or RSA private key")


def public_key_of(openssh: str) -> str:
    """Of a private key in OpenSSH's format. It is a line of authorized_keys, without a comment."""
    key = serialization.load_ssh_private_key(openssh.encode(), password=None).public_key()
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def read_ssh_key(private: str) -> SshKey:
    """What the client makes of an `identity_file`."""
    try:
        openssh = read_private_key(private).openssh
    except ValueError as error:
        raise Refused(f"The key {error}.") from None
    return SshKey(public=public_key_of(openssh), private=private)


def is_same_key(one: str, other: str) -> bool:
    """Of two public keys. A `.pub` file adds a comment."""
    return one.split()[:2] == other.split()[:2]
