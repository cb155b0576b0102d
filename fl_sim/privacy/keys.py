"""A site's secret keys, and for secure aggregation, the fingerprints of the other sites' keys."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fl_sim.io.files import read_versioned, restrict_to_owner, sync, write_json, writing
from fl_sim.privacy.secure_random import KEY_BYTES
from fl_sim.privacy.validation import MIN_SECAGG_SITES
from fl_sim.protocol.job import Job
from fl_sim.protocol.privacy import Offer
from fl_sim.utils.errors import InputError, listing

PINS_FORMAT = 1
_FINGERPRINT_DIGITS = 32
_LONG_TERM_KEYS = ("signing.key", "hashing.key", "split.key")
EXCHANGE_KEY = "exchange.key"


@dataclass(frozen=True)
class Keyring:
    """The key folder of the site `name`. Each key is created on first use."""

    folder: Path
    name: str

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self._signing_key().public_key().public_bytes_raw())

    def create(self) -> None:
        """Create whichever of the site's long-term keys do not exist yet."""
        for name in _LONG_TERM_KEYS:
            _read_or_create_key(self.folder / name)

    def secrets_as_hex(self) -> list[str]:
        """Read the secret keys and the pins as they are, without creating any."""
        files = [self.folder / name for name in (*_LONG_TERM_KEYS, "pins.json")]
        return [file.read_bytes().hex() if file.is_file() else "" for file in files]

    def keyed_hash(self, text: str) -> str:
        """Hash a text with a secret key, so that a change shows and a dictionary attack fails."""
        key = _read_or_create_key(self.folder / "hashing.key")
        return hashlib.blake2b(text.encode(), key=key, digest_size=8).hexdigest()

    def split_seed(self) -> int:
        """Return the secret seed of the site's split.

        If the run's seed were used, the server could work out a patient's split, which would help
        it to infer whether that patient is at this site.
        """
        return int.from_bytes(_read_or_create_key(self.folder / "split.key"))

    def pins(self) -> dict[str, str]:
        file = self.folder / "pins.json"
        return dict(read_versioned(file, PINS_FORMAT)["sites"]) if file.exists() else {}

    def pin(self, entered: Mapping[str, str], replace: bool) -> None:
        """Pin all the other sites at once. This site may be listed, so all can run one command."""
        pins = {site: _parse_fingerprint(site, text) for site, text in entered.items()}
        if pins.pop(self.name, self.fingerprint) != self.fingerprint:
            raise InputError(
                f"that is not this site's own fingerprint, which is {self.fingerprint}. "
                "The list was mistyped or altered, so tell the other sites."
            )
        if len(pins) + 1 < MIN_SECAGG_SITES:
            raise InputError("name all the other sites at once: there must be two or more.")
        fingerprints = [self.fingerprint, *pins.values()]
        if len(set(fingerprints)) < len(fingerprints):
            raise InputError("two sites have the same fingerprint. Each must make its own.")
        if self.pins() not in ({}, pins) and not replace:
            raise InputError(
                f"this site has pinned another set ({listing(self.pins())}). Runs that differ by "
                "one site can show the server that site's update. If all agree, add --replace."
            )
        write_json(self.folder / "pins.json", {"format": PINS_FORMAT, "sites": pins})

    def require_pinned_set(self, job: Job) -> None:
        """Refuse a job whose sites are not exactly this one and those that it has pinned."""
        pins = self.pins()
        if not pins:
            raise InputError("it has not pinned the other sites' keys yet. Run `fl-sim pin` there.")
        pinned = sorted([self.name, *pins])
        if sorted(job.clients) != pinned:
            raise InputError(
                f"it has pinned the sites {listing(pinned, 30)}, and masks for no other set, "
                f"such as this run's: {listing(job.clients, 30)}."
            )

    def offer(self, job: Job, run_folder: Path) -> Offer:
        """Return the site's public exchange key for a run, signed together with the run's terms."""
        signer = self._signing_key()
        key = _exchange_key(run_folder).public_key().public_bytes_raw().hex()
        return Offer(
            signer=signer.public_key().public_bytes_raw().hex(),
            key=key,
            signature=signer.sign(_signed_message(job, self.name, key)).hex(),
        )

    def secrets(self, job: Job, run_folder: Path, offers: Mapping[str, Offer]) -> dict[str, bytes]:
        """Verify every pinned site's offer, and return the secret that is shared with each."""
        self.require_pinned_set(job)
        own_key = _exchange_key(run_folder)
        secrets = {}
        for site, pin in self.pins().items():
            offer = offers.get(site)
            if not offer:
                raise InputError(f"it was given no key of '{site}'")
            _verify(offer, job, site, pin)
            their_key = X25519PublicKey.from_public_bytes(bytes.fromhex(offer.key))
            secrets[site] = own_key.exchange(their_key)
        return secrets

    def _signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(
            _read_or_create_key(self.folder / "signing.key")
        )


def _verify(offer: Offer, job: Job, site: str, pin: str) -> None:
    """Refuse an offer unless the site's pinned key signed it for this job."""
    signer = bytes.fromhex(offer.signer)
    found = _fingerprint(signer)
    if found != pin:
        raise InputError(
            f"the key given for '{site}' has the fingerprint {found}, and this site pinned "
            f"{pin}. It was swapped on the way, or the pin is mistyped"
        )
    try:
        Ed25519PublicKey.from_public_bytes(signer).verify(
            bytes.fromhex(offer.signature), _signed_message(job, site, offer.key)
        )
    except InvalidSignature as error:
        raise InputError(
            f"'{site}' did not sign the key given for it, with this run and its settings"
        ) from error


def _exchange_key(run_folder: Path) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_read_or_create_key(run_folder / EXCHANGE_KEY))


def _read_or_create_key(file: Path) -> bytes:
    """Return a file's key. If two processes create it at once, one wins and both read its key."""
    if not file.exists():
        restrict_to_owner(file.parent)
        temporary = file.with_suffix(f".{os.urandom(4).hex()}")
        with writing(file):
            temporary.touch(0o600)
            temporary.write_bytes(os.urandom(KEY_BYTES))
            sync(temporary)
            with suppress(FileExistsError):
                file.hardlink_to(temporary)
            temporary.unlink()
            sync(file.parent)
    key = file.read_bytes()
    if len(key) != KEY_BYTES:
        raise InputError(f"the site's {file.name} is damaged. Restore it from a backup.")
    return key


def _signed_message(job: Job, site: str, key: str) -> bytes:
    return json.dumps(
        ["fl-sim mask key", job.run_id, job.terms(), site, key], sort_keys=True
    ).encode()


def _fingerprint(public_key: bytes) -> str:
    return _grouped(hashlib.sha256(public_key).hexdigest()[:_FINGERPRINT_DIGITS])


def _grouped(digits: str) -> str:
    return "-".join(re.findall("....", digits))


def _parse_fingerprint(site: str, text: str) -> str:
    digits = re.sub(r"\W", "", text.lower())
    if not re.fullmatch(f"[0-9a-f]{{{_FINGERPRINT_DIGITS}}}", digits):
        raise InputError(
            f"the fingerprint of '{site}' should be {_FINGERPRINT_DIGITS} hexadecimal digits, as "
            f"`fl-sim pin` prints it there, and not '{text}'."
        )
    return _grouped(digits)
