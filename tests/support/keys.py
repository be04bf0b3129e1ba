"""SSH keys, in the forms that users have on their disks, and keys for TLS."""

import subprocess
from base64 import b64decode, b64encode
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

_KINDS = {
    "ed25519": (ed25519.Ed25519PrivateKey.generate, PrivateFormat.OpenSSH),
    "ecdsa": (lambda: ec.generate_private_key(ec.SECP256R1()), PrivateFormat.OpenSSH),
    "rsa": (lambda: rsa.generate_private_key(65537, 2048), PrivateFormat.OpenSSH),
    "rsa-pem": (lambda: rsa.generate_private_key(65537, 2048), PrivateFormat.TraditionalOpenSSL),
}
KEY_TYPES = tuple(_KINDS)


def self_sign(address, certificate, key):
    """Write a TLS certificate for an IP address, and its key, to these paths."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", f"subjectAltName=IP:{address}", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)


class Key:
    """A new pair, written to `path` and `path.pub`."""

    def __init__(self, path, key_type="ed25519", *, passphrase=None):
        generate, form = _KINDS[key_type]
        key = generate()
        encryption = BestAvailableEncryption(passphrase.encode()) if passphrase else NoEncryption()
        self.path = path
        self.private = key.private_bytes(Encoding.PEM, form, encryption).decode()
        self.public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
        path.touch(0o600)
        path.write_text(self.private)
        path.with_name(f"{path.name}.pub").write_text(f"{self.public}\n")

    @property
    def fingerprint(self):
        """As `ssh-keygen -l` prints it."""
        digest = sha256(b64decode(self.public.split()[1])).digest()
        return f"SHA256:{b64encode(digest).decode().rstrip('=')}"

    def fields(self, *, inline=True):
        """As the API takes it, or without `inline` as a user writes it."""
        ssh_key = {"ssh_key": {"public": self.public, "private": self.private}} if inline else {}
        return {"identity_file": str(self.path), **ssh_key}
