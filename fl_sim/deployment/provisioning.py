"""Making a federation's kits, and adding or revoking a site later."""

import ipaddress
import os
import re
from collections.abc import Sequence
from pathlib import Path

from fl_sim.deployment import certificates
from fl_sim.deployment.kits import KIT_FORMAT, Kit, ServerKit, SiteKit
from fl_sim.io.files import replacing, require_unused, write_json
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.names import name_key


def provision(
    out: Path, host: str | None, port: int | None, sites: Sequence[str], revoked: Sequence[str] = ()
) -> list[str]:
    """Make or update the kits, and return a line for each change. Existing sites are kept."""
    server = ServerKit(out / "server")
    exists = server.info_file.exists()
    if exists:
        _check_same_address(server, host, port)
    else:
        _check_new(out, host, port, sites)
    _check_names(server, sites, revoked)
    done = []
    if not exists:
        _make_server_kit(server, {"host": host, "port": port})
        done.append(f"made {server.path}")
    for site in revoked:
        server.public_key_file(site).unlink(missing_ok=True)
        done.append(f"revoked {site}")
    for site in sites:
        if not server.public_key_file(site).exists():
            _make_site_kit(SiteKit(out / site), site, server)
            done.append(f"made {out / site}")
    return done


def _check_same_address(server: ServerKit, host: str | None, port: int | None) -> None:
    if host not in (None, server.info["host"]) or port not in (None, server.info["port"]):
        raise InputError(
            f"{server.path} is for {server.address}. For another address, choose another --out."
        )


def _check_new(out: Path, host: str | None, port: int | None, sites: Sequence[str]) -> None:
    require_unused(out)
    if not host or port is None or not sites:
        raise InputError("a new federation needs --host, --port and --sites.")
    if not 0 < port < 2**16:
        raise InputError(f"port = {port} should be from 1 to 65535.")
    try:
        reachable = not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        reachable = re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?", host) is not None
    if not reachable:
        raise InputError(
            f"host = '{host}' should be the name or the address at which sites reach the server."
        )


def _check_names(server: ServerKit, sites: Sequence[str], revoked: Sequence[str]) -> None:
    for site in revoked:
        if site not in server.sites():
            raise InputError(
                f"cannot revoke '{site}', which is not a site. {suggestion(site, server.sites())}"
            )
    taken = {name_key(site): site for site in server.sites()}
    for site in sites:
        if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", site) or name_key(site) == "server":
            raise InputError(
                f"'{site}' cannot name a site. Use letters, digits, '-', '_' and '.', "
                "and not 'server'."
            )
        if taken.setdefault(name_key(site), site) != site:
            raise InputError(
                f"the sites '{site}' and '{taken[name_key(site)]}' differ only in case."
            )


def _make_server_kit(kit: ServerKit, address: dict[str, object]) -> None:
    authority, key = certificates.new_key(), certificates.new_key()
    _make_owner_only_folder(kit)
    _write(kit.path / "authority.key", certificates.pem(authority), secret=True)
    _write(kit.key_file, certificates.pem(key), secret=True)
    _write(kit.authority_file, certificates.authority_certificate(authority))
    _write(
        kit.certificate_file, certificates.server_certificate(key, authority, str(address["host"]))
    )
    write_json(kit.info_file, {"format": KIT_FORMAT, "role": kit.role, **address})


def _make_site_kit(kit: SiteKit, name: str, server: ServerKit) -> None:
    private, public = certificates.openssh_pair(certificates.new_key())
    _make_owner_only_folder(kit)
    _write(kit.key_file, private, secret=True)
    _write(kit.authority_file, server.authority_file.read_bytes())
    write_json(kit.info_file, {**server.info, "role": kit.role, "name": name})
    _write(server.public_key_file(name), public)


def _make_owner_only_folder(kit: Kit) -> None:
    kit.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write(kit.path / ".gitignore", b"*\n")  # or `git add .` nearby would commit its keys


def _write(path: Path, content: bytes, secret: bool = False) -> None:
    with replacing(path) as partial:
        partial.unlink(missing_ok=True)
        mode = 0o600 if secret else 0o644
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(content)
