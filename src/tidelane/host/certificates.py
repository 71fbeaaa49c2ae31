"""Making X.509 certificates."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

LIFETIME = timedelta(days=3650)
CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(True, False, False, False, False, True, True, False, False)


class KeyPair(NamedTuple):
    """Both are PEM."""

    certificate: bytes
    key: bytes


def new_authority(name: str) -> KeyPair:
    return _signed(name, None, x509.BasicConstraints(True, 0), _SIGNS_CERTIFICATES)


def issue(hosts: Sequence[str], authority: KeyPair | None = None) -> KeyPair:
    """A server's certificate. Without an authority it signs itself."""
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _signed(hosts[0][:64], authority, _names(hosts), usage)


def is_issued(certificate: bytes, hosts: Sequence[str], authority: bytes) -> bool:
    """Whether that authority signed it, for just these hosts."""
    try:
        own = x509.load_pem_x509_certificate(certificate)
        own.verify_directly_issued_by(x509.load_pem_x509_certificate(authority))
        names = own.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, InvalidSignature, x509.ExtensionNotFound):
        return False
    return set(names) == set(_names(hosts))


def fingerprint(pem: bytes) -> str:
    return x509.load_pem_x509_certificate(pem).fingerprint(hashes.SHA256()).hex()


def _names(hosts: Sequence[str]) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName(map(_name, hosts))


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _signed(name: str, authority: KeyPair | None, *extensions: x509.ExtensionType) -> KeyPair:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signer, issuer, issuer_id = _signer(authority) if authority else (key, subject, own_id)
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        (now - CLOCK_SKEW).replace(tzinfo=None),
        (now + LIFETIME).replace(tzinfo=None),
    )
    ids = own_id, x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(issuer_id)
    for each in (*extensions, *ids):
        builder = builder.add_extension(each, critical=isinstance(each, x509.BasicConstraints))
    return KeyPair(
        builder.sign(signer, hashes.SHA256()).public_bytes(_PEM),
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _signer(
    authority: KeyPair,
) -> tuple[ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey, x509.Name, x509.SubjectKeyIdentifier]:
    key = serialization.load_pem_private_key(authority.key, None)
    assert isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey)
    own = x509.load_pem_x509_certificate(authority.certificate)
    return key, own.subject, own.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
