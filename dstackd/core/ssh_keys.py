import base64
import hashlib
from dataclasses import dataclass

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_public_key,
)

from dstackd.core.errors import Refused


@dataclass(frozen=True)
class KeyPair:
    public: str
    private: str


@dataclass(frozen=True)
class ParsedPublicKey:
    type: str
    key: str  # Type and key, without the comment.
    comment: str
    fingerprint: str  # As `ssh-keygen -l` prints it.


def generate_key_pair(comment: str, *, seed: bytes | None = None) -> KeyPair:
    key = Ed25519PrivateKey.from_private_bytes(seed) if seed else Ed25519PrivateKey.generate()
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode()
    return KeyPair(f"{public} {comment}", private)


def parse_public_key(text: str) -> ParsedPublicKey:
    """Read one line of an OpenSSH `.pub` file. The error never quotes it: it might be a private key."""
    try:
        (line,) = text.removeprefix("\ufeff").strip().splitlines()
        key_type, encoded, *comment = line.split()
        blob = base64.b64decode(encoded, validate=True)  # The loader skips stray characters; sshd does not.
        load_ssh_public_key(f"{key_type} {encoded}".encode())
    except (ValueError, UnsupportedAlgorithm, NotImplementedError):
        raise Refused("That is not an OpenSSH public key. Send the one line of a `.pub` file.") from None
    digest = base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")
    return ParsedPublicKey(key_type, f"{key_type} {encoded}", " ".join(comment), f"SHA256:{digest}")
