"""The models that a model descends from, through `init-from`."""

from fl_sim.protocol.record import Record


class Ancestor(Record):
    """An earlier model, with the privacy that its own training spent."""

    run: str
    """The id of its run, or "" for an export of release 0.1.0."""
    round: int | None
    method: str
    is_export: bool = False
    """Whether the next run started from its export, and so did not keep its split."""
    is_onboarded: bool = False
    on_sites: bool = False
    has_noise: bool = False
    epsilon: float | None = None
    delta: float | None = None
    """These two are None without noise, and for an export of release 0.2.0."""
