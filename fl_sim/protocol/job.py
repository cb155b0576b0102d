"""The job: the part of a run's plan that the server sends to every client."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from fl_sim.protocol.lineage import Ancestor
from fl_sim.protocol.privacy import Noise, NoisedSizes
from fl_sim.protocol.record import Record
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.settings.fields import LOCAL_DEFAULTS, Settings
from fl_sim.settings.identity import identity
from fl_sim.settings.values import is_weights_file
from fl_sim.utils.seeds import derive_rng

ExampleKind = Literal["image", "bag", "volume"]
"""What has one target: an image, a bag of 2D images, or one or more volumes."""


def counting_notes(kind: ExampleKind) -> list[str]:
    """Say what a report's counts of images stand for, unless they are of images."""
    return [] if kind == "image" else [f"Wherever images are counted, each {kind} counts as one."]


class Job(Record):
    """All that a client needs in order to build the run's model and to train it."""

    run_id: str
    settings: Settings
    classes: tuple[str, ...]
    clients: tuple[str, ...]
    image_size: int
    examples: ExampleKind = "image"
    volumes: VolumeForm | None = None
    """What its volumes are like. Real sites do not say so under `epsilon`."""
    method_root: str = ""
    """The folder from which a user's own method is imported, in simulation."""
    method_code: str = ""
    """A hash of that method. Release 0.1.0 kept none."""
    model_root: str = ""
    model_code: str = ""
    """The folder and the hash of a user's own network."""
    augment_root: str = ""
    augment_code: str = ""
    """Those of a user's own augmentation."""
    noise: dict[str, Noise] = Field(default_factory=dict)
    """Each client's DP-SGD noise multiplier, under `epsilon`. A real site checks its own."""
    sizes: dict[str, NoisedSizes] = Field(default_factory=dict)
    """The split sizes of the sites with a privacy limit, as they were when the run was planned."""
    whole_noise: tuple[str, ...] = ()
    """The sites that add all of a closed-form head's noise, even under secure aggregation."""
    ancestors: tuple[Ancestor, ...] = ()
    """The models that the run descends from. The last is the one that it starts from."""
    frozen_file: str = ""
    """In a simulation, a file of the frozen tensors that take that model's values."""

    def portable(self) -> Self:
        """Return a copy without any path of this machine, for real sites and exported models."""
        job = self.with_files_in(Path())
        server_data = "held by the server" if self.settings.server_data else ""
        settings = job.settings.model_copy(update=LOCAL_DEFAULTS | {"server_data": server_data})
        local = ("method_root", "method_code", "model_root", "augment_root", "frozen_file")
        blanked = dict.fromkeys(local, "")
        return job.model_copy(update={"settings": settings, **blanked})

    def terms(self) -> dict[str, Any]:
        """Return what identifies the run, for a site to approve or to sign."""
        values = (self.settings.weights, *self.settings.method_args.values())
        terms = {
            "settings": identity(self.settings),
            "files": [Path(value).name for value in values if is_weights_file(value)],
            "classes": self.classes,
            "side": self.image_size,
            "sites": sorted(self.clients),
        }
        if self.sizes or self.whole_noise:  # a run of release 0.2.0 keeps its terms
            terms["limits"] = self.model_dump(mode="json", include={"sizes", "whole_noise"})
        if self.ancestors:
            terms["starts from"] = self.ancestors[-1].model_dump()
        if self.settings.positive or self.settings.subgroups:
            terms["reports"] = [self.settings.positive, self.settings.subgroups]
        return terms

    def unit_name(self, unit: str) -> str:
        """Name a unit of privacy. Budgets and ledgers call any single example an image."""
        return self.examples if unit == "image" else unit

    @property
    def clients_per_round(self) -> int:
        if self.settings.scope == "pooled":
            return 1
        fraction = 1 if self.settings.scope == "alone" else self.settings.fraction
        return max(1, round(fraction * len(self.clients)))

    def sample(self, server_round: int) -> list[str]:
        """Draw a round's clients. No method affects it, so all see the same clients for a seed."""
        names = sorted(self.clients)
        rng = derive_rng(self.settings.seed, "sample", server_round)
        return [names[i] for i in sorted(rng.permutation(len(names))[: self.clients_per_round])]

    def stores_state(self, phase_trains: bool) -> bool:
        """Say whether clients store their private tensors after a round.

        They do not while they only send statistics, since those tensors are yet to be solved for.
        """
        return phase_trains or self.settings.scope == "alone"

    def with_files_in(self, folder: Path) -> Self:
        """Return a copy that looks for each weights file in `folder`, under the same name."""

        def moved(value: object) -> object:
            return str(folder / Path(str(value)).name) if is_weights_file(value) else value

        arguments = {name: moved(value) for name, value in self.settings.method_args.items()}
        update = {"weights": moved(self.settings.weights), "method_args": arguments}
        return self.model_copy(update={"settings": self.settings.model_copy(update=update)})
