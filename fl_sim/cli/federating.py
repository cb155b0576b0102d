"""The commands that set up and run a federation of real sites."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fl_sim.basics.kits import ServerKit, SiteKit, SiteState
from fl_sim.cli.parsing import Parser, absolute_path, given_settings
from fl_sim.config import SITE_KEYS


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def provision(parser: Parser, words: Sequence[str]) -> None:
    """Make a federation's kits; later, add or revoke sites."""
    parser.add_argument("--host", help="the name or address at which sites reach the server")
    parser.add_argument("--port", type=int)
    parser.add_argument("--sites", type=_names, default=[], metavar="A,B", help="sites to add")
    parser.add_argument(
        "--revoke", type=_names, default=[], metavar="A,B", help="sites to shut out"
    )
    parser.add_argument("--out", metavar="DIR", type=absolute_path, required=True)
    arguments = parser.read(words)
    from fl_sim.deployment import provisioning

    done = provisioning.provision(
        arguments.out, arguments.host, arguments.port, arguments.sites, arguments.revoke
    )
    print("\n".join(done) or "nothing to change")


def serve(parser: Parser, words: Sequence[str]) -> None:
    """Run a federation's server, until it is stopped."""
    parser.add_argument("kit", metavar="KIT", type=absolute_path)
    parser.add_argument(
        "--listen",
        metavar="ADDRESS",
        help="by default all addresses, unless the kit's host is loopback",
    )
    arguments = parser.read(words)
    from fl_sim.deployment import server

    with suppress(KeyboardInterrupt):  # being stopped is how a service ends
        server.serve(ServerKit(arguments.kit), arguments.listen)


def site(parser: Parser, words: Sequence[str]) -> None:
    """Run one site, until it is stopped."""
    parser.add_argument("kit", metavar="KIT", type=absolute_path)
    parser.add_argument(
        "--state", metavar="DIR", type=absolute_path, help="for private state (default KIT/state)"
    )
    parser.add_argument("--once", action="store_true", help="exit when a run has finished")
    parser.add_settings(SITE_KEYS, required=["data"], defaults=False)
    arguments = parser.read(words)
    (kit := SiteKit(arguments.kit)).require()
    state = SiteState(arguments.state or kit.default_state)
    from fl_sim.deployment.node import Node, describe_sent
    from fl_sim.runs.folder import exclusive

    node = Node(kit, state, given_settings(arguments))
    with exclusive(state.path), suppress(*() if arguments.once else [KeyboardInterrupt]):
        node.check_data()
        node.serve(partial(describe_sent, state), arguments.once)
