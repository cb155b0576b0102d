"""How models do at sites that did not train them: the figures, and the words for them."""

from contextlib import suppress
from pathlib import Path
from statistics import mean

from pydantic import Field

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import Metric
from fl_sim.protocol.record import Record
from fl_sim.studies.compare.candidates import WITHOUT_NOISE
from fl_sim.utils.errors import with_article

MAX_SITES = 32
_WIDE_SPREAD = 20  # points
ACROSS_FILE = "across-sites.json"

ScoresBySite = dict[str, Estimate | None]


class UnseenSite(Record):
    """The scores on all the images of a site that was left out."""

    images: int
    federated: Estimate | None
    """The compared score of the other sites' federated model."""
    scores: dict[str, Estimate | None]
    """That model's usual metrics."""
    borrowed_from: ScoresBySite
    """The compared score of each other site's own model."""

    @property
    def borrowed(self) -> float | None:
        scores = [score.value for score in self.borrowed_from.values() if score]
        return mean(scores) if scores else None


class AcrossSites(Record):
    """The contents of across-sites.json, from which a report can be written without the data."""

    key: str = ""
    """A hash of the runs and the score that it is for."""
    method: str = ""
    own: dict[str, ScoresBySite] = Field(default_factory=dict)
    """The test score of each site's own model, by the site that it is tested at."""
    federated: ScoresBySite = Field(default_factory=dict)
    unseen: dict[str, UnseenSite] = Field(default_factory=dict)
    why_not: str = ""
    """The reason why a part is missing."""

    @classmethod
    def read(cls, folder: Path) -> "AcrossSites":
        file = folder / ACROSS_FILE
        with suppress(OSError, ValueError):  # it can be computed again
            return cls.model_validate_json(file.read_bytes())
        return cls()

    @property
    def cross_site(self) -> dict[str, ScoresBySite]:
        name = "(federated)" if "federated" in self.federated else "federated"
        return self.own | ({name: self.federated} if self.federated else {})

    def for_a_new_hospital(self, metric: Metric, are_real: bool) -> str:
        """Say what a new hospital should expect. `are_real` is false for drawn clients."""
        federated = [site.federated.value for site in self.unseen.values() if site.federated]
        if not federated:
            return (
                f"What a new hospital would get was not measured: {self.why_not}"
                if self.why_not
                else ""
            )
        model = f"the federated {self.method.removesuffix(WITHOUT_NOISE)} model"
        if self.method.endswith(WITHOUT_NOISE):
            model += ", before any privacy noise"
        spread = f"each site, when left out, got from {min(federated):.0f} to {max(federated):.0f}"
        if max(federated) - min(federated) > _WIDE_SPREAD:
            text = (
                f"A new hospital cannot count on the {metric.words} of {model}, and should test it "
                f"first: {spread}, with a mean of {mean(federated):.0f}."
            )
        else:
            score = f"{with_article(metric.words)} of about {mean(federated):.0f}"
            text = f"A new hospital can expect {score} from {model}: {spread}."
        borrowed = [site.borrowed for site in self.unseen.values() if site.borrowed is not None]
        if borrowed:
            text += f" Borrowing one site's own model gives about {mean(borrowed):.0f}."
        if not are_real:
            text += " These clients are drawn from one set, and a real hospital will differ more."
        return text
