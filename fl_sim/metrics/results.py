"""All the results of one model's evaluation, from which a report is written."""

from dataclasses import dataclass, field
from functools import cached_property

from fl_sim.data.subgroups import Subgroups
from fl_sim.metrics.breakdown import Breakdown, Group, GroupRow, ScoreOptions
from fl_sim.metrics.gaps import Gap, clearest_by_column, largest_gaps
from fl_sim.metrics.state import MetricState, Predictions, Threshold


@dataclass(frozen=True)
class SiteDetails:
    """What real sites have sent beside their overall sums."""

    groups: dict[str, Group] = field(default_factory=dict)
    """The states of each site that sent sums."""
    total: Breakdown | None = None
    validation: dict[str, Group] = field(default_factory=dict)
    rows: dict[str, GroupRow] = field(default_factory=dict)
    subgroup_rows: dict[str, dict[str, GroupRow]] = field(default_factory=dict)
    """These two are the scores of sites with `min-count`, which cannot be added to the others'."""
    warnings: tuple[str, ...] = ()

    def gaps(self, options: ScoreOptions) -> list[Gap]:
        return largest_gaps(self.subgroup_rows, options.group_metrics)

    def own_warnings(self, options: ScoreOptions) -> list[str]:
        """Give the warnings of an evaluation to which no site has sent sums."""
        return [*(gap.warning() for gap in clearest_by_column(self.gaps(options))), *self.warnings]


@dataclass(frozen=True)
class EvaluationResults:
    """The states of one evaluation. They are of test images, unless named otherwise."""

    classes: tuple[str, ...]
    overall: MetricState
    clients: dict[str, MetricState]
    validation: MetricState | None = None
    """The state of all the validation images together."""
    target: MetricState | None = None
    own_validation: dict[str, MetricState] = field(default_factory=dict)
    """The state of each client's validation images."""
    personal: bool = False
    """Whether each client has a model of its own."""
    options: ScoreOptions = field(default_factory=ScoreOptions)
    subgroups: Subgroups = field(default_factory=dict)
    names_patients: bool = False
    """These two say how to break the predictions down, where the images are."""
    sites: SiteDetails = field(default_factory=SiteDetails)
    threshold: Threshold | None = None
    """The rule by which an exported model made the predictions, if it has one."""

    @property
    def positive_threshold(self) -> float | None:
        """The model's threshold, if it applies to the `positive` classes."""
        positive, threshold = self.options.positive, self.threshold
        if not (positive and threshold):
            return None
        if threshold.labels == positive.labels:
            return threshold.probability
        return None if positive.merged_task else 1 - threshold.probability

    @cached_property
    def breakdown(self) -> Breakdown:
        if isinstance(self.overall, Predictions):
            return Breakdown.of(self.overall, self.options, self.subgroups, self.names_patients)
        return self.sites.total or Breakdown(Group(0, self.overall, self.positive_of(self.overall)))

    def positive_of(self, state: MetricState) -> MetricState | None:
        return self.options.positive.state_of(state) if self.options.positive else None

    def positive_at(self, client: str) -> MetricState | None:
        """Return one client's state for the `positive` classes, if it is known."""
        sent = self.sites.groups.get(client)
        return sent.positive if sent else self.positive_of(self.clients[client])

    def positive_validation(self, client: str | None = None) -> MetricState | None:
        """Return the same for the validation images of one client, or of all."""
        state = self.own_validation.get(client) if client else self.validation
        known = self.positive_of(state) if state else None
        sent = [group for name, group in self.sites.validation.items() if client in (None, name)]
        return known or (Group.summed(sent).positive if sent else None)

    @cached_property
    def subgroup_rows(self) -> dict[str, dict[str, GroupRow]]:
        rows = {
            column: {value: group.row(self.options) for value, group in groups.items()}
            for column, groups in self.breakdown.subgroups.items()
        }
        return rows | self.sites.subgroup_rows

    @cached_property
    def gaps(self) -> list[Gap]:
        return largest_gaps(self.subgroup_rows, self.options.group_metrics)

    def warnings(self) -> list[str]:
        """Warn of each clear gap between subgroups, and of what sites have withheld."""
        return [*(gap.warning() for gap in clearest_by_column(self.gaps)), *self.sites.warnings]
