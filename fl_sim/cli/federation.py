"""The commands that set up and run a federation of real sites."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fl_sim.cli.parsing import absolute_path, path_argument, path_option, with_settings
from fl_sim.deployment.kits import ServerKit, SiteKit
from fl_sim.io.locks import exclusive
from fl_sim.settings.fields import SITE_KEYS, RawSettings
from fl_sim.site.policy import read_policy
from fl_sim.site.state import SiteState
from fl_sim.utils.imports import heavy_imports


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def provision(
    out: Annotated[Path, path_option("the folder of all the kits")],
    host: Annotated[
        str | None, typer.Option(help="the name or address at which sites reach the server")
    ] = None,
    port: Annotated[int | None, typer.Option(help="the server's public port")] = None,
    sites: Annotated[str, typer.Option(metavar="A,B", help="sites to add")] = "",
    revoke: Annotated[str, typer.Option(metavar="A,B", help="sites whose keys to revoke")] = "",
) -> None:
    """Make a federation's kits; later, add or revoke sites."""
    from fl_sim.deployment import provisioning

    done = provisioning.provision(out, host, port, _names(sites), _names(revoke))
    print("\n".join(done) or "nothing to change")


def serve(
    kit: Annotated[Path, path_argument("KIT", "the server's kit")],
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="the address to bind; by default all, or loopback if the kit's host is",
        ),
    ] = None,
) -> None:
    """Run a federation's server, until it is stopped."""
    from fl_sim.deployment import server

    with suppress(KeyboardInterrupt):  # being stopped is how a service ends
        server.serve(ServerKit(kit), listen)


@with_settings(SITE_KEYS, required=["data"])
def site(
    given: RawSettings,
    kit: Annotated[Path, path_argument("KIT", "this site's kit")],
    state: Annotated[
        Path | None, path_option("the folder of private state (default KIT/state)")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", parser=absolute_path, help="what this site accepts, as TOML"),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="exit when a run has finished")] = False,
) -> None:
    """Run one site, until it is stopped."""
    site_kit = SiteKit(kit)
    site_kit.require()
    site_state = SiteState(state or site_kit.default_state)
    site_policy = read_policy(policy)
    with heavy_imports():
        from fl_sim.reports.site_report import write_cases_on_finishing
        from fl_sim.site.approval_prompts import ask_at_terminal
        from fl_sim.site.node import Node

    node = Node(site_kit, site_state, given, site_policy, partial(ask_at_terminal, site_state))
    with exclusive(site_state.path):
        try:
            node.check_data()
            node.serve(partial(write_cases_on_finishing, site_state), once)
        except KeyboardInterrupt:
            if once:  # otherwise, being stopped is how a service ends
                raise
