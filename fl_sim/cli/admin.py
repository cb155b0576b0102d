"""The commands that inspect and manage a server or a site."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from fl_sim.cli.parsing import absolute_path, path_argument, with_settings
from fl_sim.deployment.kits import ServerKit, SiteKit, is_server_kit
from fl_sim.io.locks import exclusive
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.site import provenance
from fl_sim.site.state import SiteState, site_state_in
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.terminal import aligned, printable

log = logging.getLogger("fl_sim")

_SITE_HELP = "a site's kit, or the folder that its --state names"


def _state_in(folder: Path) -> SiteState:
    state = site_state_in(folder)
    if state:
        return state
    raise InputError(
        f"the site {SiteKit(folder).name} has never run with its state in {folder}. "
        "If it has --state, give that folder."
    )


def _warn_if_foreign(state: SiteState) -> None:
    warning = provenance.warning(state)
    if warning:
        log.warning("%s", warning)


def status(kit: Annotated[Path, path_argument("KIT", f"the server's kit, {_SITE_HELP}")]) -> None:
    """Show a server's sites and runs, or a site's runs, privacy budget and approval requests."""
    from fl_sim.cli.status import server_status, site_status

    if is_server_kit(kit):
        print(printable(server_status(ServerKit(kit))))
        return
    state = site_state_in(kit)
    if state:
        _warn_if_foreign(state)
        text = site_status(state)
    else:
        _warn_if_foreign(SiteState(SiteKit(kit).default_state))
        text = f"site {SiteKit(kit).name}: never run here. If it has --state, give that folder."
    print(printable(text))


def stop(
    kit: Annotated[Path, path_argument("KIT", f"the server's kit; with --run, {_SITE_HELP}")],
    run: Annotated[
        str | None,
        typer.Option(metavar="ID", help="on a site: end that run for good, and free its budget"),
    ] = None,
) -> None:
    """Stop the server's run, on its sites too. Repeat the run's command to resume it."""
    from fl_sim.deployment.launches import running

    if run is not None:
        print(f"ended the run {_end_on_site(_state_in(kit), run.strip().lower())}")
        return
    if site_state_in(kit):
        raise InputError(
            f"{kit} is a site's, and not a server kit. To end a run there, give --run ID."
        )
    server = ServerKit(kit)
    server.require()
    launches = running(server)
    if not launches:
        print("no run is in progress")
    for launch in launches:
        run_id = launch.record().get("run")
        launch.stop()
        print(f"stopped the run {run_id}" if run_id else "stopped a run before its first round")


def _end_on_site(state: SiteState, wanted: str) -> str:
    """End the run whose id starts with `wanted`, free its reservation, and return its id."""
    with state.editing_ledger() as ledger:
        held = [run for run, account in ledger.runs.items() if account.reserved]
        matching = [run for run in held if wanted and run.startswith(wanted)]
        if len(matching) != 1:
            raise InputError(
                f"'{wanted}' starts the id of {len(matching) or 'none'} of the runs that hold some "
                f"of this site's budget. Those are: {listing(held) or 'none'}."
            )
        ledger.end(matching[0])
    return matching[0]


def approve(
    kit: Annotated[Path, path_argument("KIT", _SITE_HELP)],
    request: Annotated[
        str, typer.Argument(metavar="ID", help="the request's id, from `fl-sim status`")
    ],
    decline: Annotated[
        bool, typer.Option("--decline", help="refuse the run, or withdraw an approval")
    ] = False,
) -> None:
    """Let a site join a run that waits for a person's approval."""
    from fl_sim.site.approvals import Approvals

    Approvals(_state_in(kit)).answer(request.strip().lower(), not decline)
    print("declined" if decline else "approved")


def pin(
    kit: Annotated[Path, path_argument("KIT", _SITE_HELP)],
    sites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=FINGERPRINT ...]", help="every other site; this one may be listed too"
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="replace the sites pinned earlier")
    ] = False,
    accept_state: Annotated[
        bool, typer.Option("--accept-state", help="trust state that this machine did not make")
    ] = False,
    new_key: Annotated[
        bool, typer.Option("--new-key", help="set the keys and pins aside, and make new keys")
    ] = False,
) -> None:
    """Show this site's key fingerprint, or pin the other sites', for secure aggregation."""
    from fl_sim.cli.status import describe_keys

    if accept_state and new_key:
        raise InputError("give either --accept-state or --new-key.")
    state = site_state_in(kit)
    if state:
        keys = state.keyring(state.read_info()["name"])
    else:
        state = SiteState(SiteKit(kit).default_state)
        keys = state.keyring(SiteKit(kit).name)
        log.info("the keys stay in this kit. For a site with --state, give that folder instead.")
    pins = _parse_pins(sites or [])
    provenance.claim_if_new(state)
    if new_key:
        with exclusive(state.path):
            provenance.renew(state)
        log.info("the old keys are set aside. Every site must pin the new fingerprint.")
    elif accept_state:
        provenance.accept(state)
    _warn_if_foreign(state)
    if pins:
        was_own = not provenance.is_foreign(state)
        keys.pin(pins, replace)
        if was_own:
            provenance.accept(state)  # with the new pins
    print(printable(describe_keys(keys)))


def _parse_pins(words: list[str]) -> dict[str, str]:
    parts = [word.strip(" ,;").partition("=") for word in words]
    names = [name.strip() for name, _, _ in parts]
    pins = {}
    for name, (_, equals, fingerprint) in zip(names, parts, strict=True):
        if not name or not equals or names.count(name) > 1:
            raise InputError(f"give each site once, as NAME=FINGERPRINT with no spaces: '{name}'.")
        pins[name] = fingerprint.strip()
    return pins


@with_settings(["cache_dir"])
def clean(
    given: RawSettings,
    kit: Annotated[
        Path | None,
        typer.Argument(
            metavar="[KIT]", parser=absolute_path, help=f"for its old runs: {_SITE_HELP}"
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="remove them without asking")] = False,
) -> None:
    """List cached images and a site's old runs, and remove them if you agree."""
    from fl_sim.site.cleanup import cached_images, old_runs

    state = _state_in(kit) if kit else None
    stored = {"cache_dir": state.read_info()["settings"].get("cache_dir", "")} if state else {}
    found = cached_images(validate(stored | given).cache_folder)
    if state:
        found += old_runs(state)
    if not found:
        print("nothing to remove")
        return
    sizes = [leftover.size / 1e6 for leftover in found]
    rows = [
        [leftover.description, f"{mb:,.1f} MB", leftover.path]
        for leftover, mb in zip(found, sizes, strict=True)
    ]
    print(aligned(rows, numbers=False))
    if not (yes or _confirm(f"Remove these {sum(sizes):,.1f} MB?")):
        print(f"nothing was removed; --yes removes these {sum(sizes):,.1f} MB")
        return
    for leftover in found:
        if state and leftover.run and state.ledger_file.exists():
            with state.editing_ledger() as ledger:
                ledger.end(leftover.run)  # it can no longer resume
        leftover.remove()
    print(f"removed {sum(sizes):,.1f} MB")


def _confirm(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
