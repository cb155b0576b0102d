"""The part of a report, and of a model card, that scores masks."""

from collections.abc import Mapping

from fl_sim.metrics.assessment import MaskScores, StructureScores
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.protocol.job import ExampleKind
from fl_sim.reports.page import Part
from fl_sim.reports.score_report import ScoreReport
from fl_sim.reports.score_tables import with_interval
from fl_sim.reports.table_formats import Table

_DEFINITIONS = (
    "Dice and IoU are taken at each mask's own resolution, for each image that has the structure, "
    "and averaged over those images and then over the structures. An image without it counts only "
    "towards the false alarms, which are images in which any pixel of it is predicted. The "
    "intervals are at 95%, and count a patient's images together.",
    "HD95 is the larger of the two directed 95th percentiles of the distances between the true and "
    "the predicted boundary, in pixels for 2D images and in millimetres for volumes. A missed "
    "structure, of which no pixel is predicted, has a Dice of 0 and no HD95: so read the HD95 "
    "with the number missed.",
)
_NOISED = (
    "A site's privacy limit has added noise to these figures, and their intervals include it. A "
    "patient counts once, by the mean of their images. Such a site sends only the Dice and the "
    "false alarms."
)


class SegmentationReport(ScoreReport):
    """The scores of all the images, of each structure, and of each client."""

    def summary(self) -> list[str]:
        scores: MaskScores = self.overall
        sentences = []
        if scores.dice:
            sentences.append(
                f"Dice {with_interval(scores.dice)}, on {self.counted(scores.images)}."
            )
        if scores.missed is not None and scores.present:
            sentences.append(f"Missed: {scores.missed:,} of {scores.present:,} structures.")
        if scores.false_alarm_rate:
            sentences.append(f"False alarms: {_false_alarms(scores)}.")
        elif not scores.noised:
            kind = self.results.options.examples
            sentences.append(
                f"No test {kind} lacks a structure, so false alarms were not measured."
            )
        return [" ".join(sentences)] if sentences else []

    def parts(self) -> list[Part]:
        rows = {self.overall_label: self.overall, **self.unseen}
        kind = self.results.options.examples
        parts: list[Part] = [scores_table(f"Scores on the test {kind}s", rows, kind)]
        if len(self.overall.per_class) > 1:
            parts.append(structure_table(self.overall, kind))
        if len(self.clients) > 1:
            parts.append(scores_table("Each client's scores", self.clients, kind, explained=False))
        return parts + self.subgroup_parts()


def scores_table(
    title: str, rows: Mapping[str, MaskScores], kind: ExampleKind, explained: bool = True
) -> Table:
    cells = [[name, f"{scores.images:,}", *_cells(scores)] for name, scores in rows.items()]
    notes = list(_DEFINITIONS) if explained else []
    if explained and any(scores.noised for scores in rows.values()):
        notes.append(_NOISED)
    return Table(title, [f"{kind.capitalize()}s of", "Number", *_header(kind)], cells, notes)


def structure_table(scores: MaskScores, kind: ExampleKind) -> Table:
    rows = [[name, *_cells(own)] for name, own in scores.per_class.items()]
    return Table("By structure", ["Structure", *_header(kind)], rows)


def _header(kind: ExampleKind) -> list[str]:
    unit = "mm" if kind == "volume" else "pixels"
    return ["Dice, %", "IoU, %", f"HD95, {unit}", "Missed", "False alarms"]


def _cells(scores: StructureScores) -> list[str]:
    is_counted = scores.missed is not None and scores.present
    return [
        with_interval(scores.dice),
        with_interval(scores.iou),
        with_interval(scores.hd95)
        if isinstance(scores.hd95, Estimate | None)
        else f"{scores.hd95:.1f}",
        f"{scores.missed:,} of {scores.present:,}" if is_counted else "n/a",
        _false_alarms(scores),
    ]


def _false_alarms(scores: StructureScores) -> str:
    if not scores.false_alarm_rate:
        return "n/a"
    if scores.false_alarms is None:
        return f"{with_interval(scores.false_alarm_rate)} in 100"
    return f"{scores.false_alarms:,} of {scores.absent:,}"
