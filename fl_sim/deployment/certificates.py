"""A federation's keys and certificates."""

import datetime
import ipaddress
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFETIME = datetime.timedelta(days=3650)
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fl-sim federation authority")])
_SERVER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fl-sim server")])

Key = ec.EllipticCurvePrivateKey


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP384R1())


def pem(key: Key) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def openssh_pair(key: Key) -> tuple[bytes, bytes]:
    """Return the private and public keys in the format of Flower's node authentication."""
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH),
    )


def authority_certificate(authority: Key) -> bytes:
    unused = (
        "digital_signature",
        "content_commitment",
        "key_encipherment",
        "data_encipherment",
        "key_agreement",
        "encipher_only",
        "decipher_only",
    )
    usage = x509.KeyUsage(key_cert_sign=True, crl_sign=True, **dict.fromkeys(unused, False))
    return _sign(
        _AUTHORITY, authority, authority, [x509.BasicConstraints(ca=True, path_length=0), usage]
    )


def server_certificate(key: Key, authority: Key, host: str) -> bytes:
    """Certify `host`, and the loopback address at which the proxy reaches the SuperLink."""
    names = x509.SubjectAlternativeName(
        [_general_name(name) for name in dict.fromkeys([host, "127.0.0.1"])]
    )
    purpose = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _sign(
        _SERVER, key, authority, [x509.BasicConstraints(ca=False, path_length=None), names, purpose]
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _sign(subject: x509.Name, key: Key, authority: Key, extensions: list[Any]) -> bytes:
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)  # clocks differ
    builder = x509.CertificateBuilder(
        _AUTHORITY, subject, key.public_key(), x509.random_serial_number(), start, start + _LIFETIME
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
    ]
    for extension in (*extensions, *identifiers):
        builder = builder.add_extension(
            extension, critical=isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        )
    return builder.sign(authority, hashes.SHA384()).public_bytes(Encoding.PEM)
