"""A certificate authority, as a cluster has."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

SERVER_NAME = "kubernetes.default"


@dataclass(frozen=True)
class Pair:
    certificate: bytes
    key: bytes


class Authority:
    def __init__(self):
        self._key, self._name = _new_key(), x509.Name.from_rfc4514_string("CN=kubernetes")
        self.certificate = self._sign(self._name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, subject):
        """It serves as 127.0.0.1 and `SERVER_NAME`, and signs in as its subject."""
        key, names = _new_key(), [x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName(SERVER_NAME)]
        certificate = self._sign(
            x509.Name.from_rfc4514_string(subject), key, x509.SubjectAlternativeName(names)
        )
        return Pair(
            certificate, key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        )

    def _sign(self, subject, key, extension):
        now, day = datetime.now(UTC), timedelta(days=1)
        unsigned = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = unsigned.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(Encoding.PEM)


def _new_key():
    return ec.generate_private_key(ec.SECP256R1())
