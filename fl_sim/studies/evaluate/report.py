"""An evaluation's report.html and evaluation.json."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from fl_sim import __version__
from fl_sim.io.files import write_text
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.job import counting_notes
from fl_sim.reports import subgroup_report
from fl_sim.reports.cohort_report import cohort_numbers, cohort_table
from fl_sim.reports.page import Part, write_page
from fl_sim.reports.predictions import links_to_cases, write_cases
from fl_sim.reports.score_report import NUMBERS, ScoreReport
from fl_sim.reports.score_tables import digits_of, with_interval
from fl_sim.reports.table_formats import Table
from fl_sim.studies.evaluate.outcome import Contrast, Outcome, Scored
from fl_sim.utils.errors import listing

EVALUATION_FORMAT = 1
PAGE = "report.html"
_EVERYONE = "All the images"


def write_evaluation(out: Path, outcome: Outcome) -> dict[str, Any]:
    """Write the evaluation's files, and return the contents of evaluation.json."""
    first, *others = outcome.scored
    reports = [_score_report(scored) for scored in outcome.scored]
    numbers = {
        "format": EVALUATION_FORMAT,
        "release": __version__,
        "summary": [*_comparison(outcome), *_summary(outcome, reports[0])],
        "warnings": outcome.warnings(),
        "checked": outcome.is_checked,
        "left_out": outcome.left_out.model_dump() if outcome.left_out else None,
        "cohort": cohort_numbers(outcome.cohorts),
        **_model_numbers(first, reports[0], outcome),
    }
    if others:
        numbers["other"] = _model_numbers(others[0], reports[1], outcome)
        numbers["difference"] = {one.key: one.difference for one in outcome.contrasts}
    text = json.dumps(numbers, allow_nan=False) + "\n"
    write_text(out / NUMBERS, text)
    stored: dict[str, Any] = json.loads(text)
    with_page = outcome.job.settings.report
    if outcome.cache and first.results:
        by_site = first.results.clients.items()
        predictions = {site: state for site, state in by_site if isinstance(state, Predictions)}
        write_cases(out, outcome.cache, outcome.job.classes, predictions, with_page)
    if with_page:
        _write_page(out, outcome, reports[0], stored)
    return stored


def _score_report(scored: Scored) -> ScoreReport | None:
    results = scored.results
    return results.overall.task.report(results, _EVERYONE) if results else None


def _model_numbers(scored: Scored, report: ScoreReport | None, outcome: Outcome) -> dict[str, Any]:
    exported, sites = scored.model.exported, scored.sites
    if report:
        numbers = report.numbers()
    else:
        numbers = dict.fromkeys(("overall", "target", "positive", "by_patient")) | {"clients": {}}
        numbers |= subgroup_report.numbers({}, sites.subgroup_rows, sites.gaps(outcome.options))
    numbers["clients"] |= {
        name: subgroup_report.row_numbers(row) for name, row in sites.rows.items()
    }
    model = {"name": scored.model.name, "run": exported.run, "threshold": exported.threshold}
    return {"model": model, **numbers}


def _summary(outcome: Outcome, report: ScoreReport | None) -> list[str]:
    """Give the first model's main scores, and say what was done about its training patients."""
    name = outcome.scored[0].model.name
    if not report:
        lines = ["Every site withholds its sums, so there are scores only for each by itself."]
    else:
        state = report.results.overall
        scores = [
            f"{metric.words} {with_interval(metric.estimate(state), digits=digits_of(metric))}"
            for metric in state.task.reported_metrics
        ]
        lines = report.summary() or [f"On {report.counted(state.images)}: {', '.join(scores)}."]
        if len(outcome.scored) > 1:
            lines = [f"{name}: {line}" for line in lines]
    left_out = outcome.left_out
    if left_out and left_out.images:
        whose = f" of {left_out.patients:,} patients" if left_out.patients < left_out.images else ""
        lines.append(
            f"{left_out.images:,} more {outcome.job.examples}s{whose} are left out, since they "
            "or their patients were used to train or to validate "
            f"{'either model' if len(outcome.scored) > 1 else 'the model'}."
        )
    elif outcome.is_checked:
        lines.append(
            "No training or validation patient of the recorded runs is among those scored."
        )
    return lines


def _comparison(outcome: Outcome) -> list[str]:
    """Say which of two models is better, by the AUC if there is one."""
    if not outcome.contrasts:
        return []
    by_key = {one.key: one for one in outcome.contrasts}
    main = by_key.get("positive_auc") or by_key.get("auc") or outcome.contrasts[0]
    first, second = (scored.model.name for scored in outcome.scored)
    opening = {
        "better": f"{first} is better than {second}",
        "worse": f"{first} is worse than {second}",
        "cannot tell": f"these images cannot tell {first} from {second}",
    }[_verdict(main)]
    text = f"On the same patients, {opening} by the {main.metric.words}."
    ours, theirs = main.scores
    if ours and theirs and main.difference:
        text += (
            f" The {main.words} is {main.metric.text(ours.value)} against "
            f"{main.metric.text(theirs.value)}, a difference of "
            f"{with_interval(main.difference, '+', digits_of(main.metric))}."
        )
    for verdict in ("better", "worse"):
        others = [
            f"{one.words} ({one.difference.value:+{digits_of(one.metric)}})"
            for one in outcome.contrasts
            if one.difference and _verdict(one) == verdict != _verdict(main)
        ]
        if others:
            text += f" But {first} is clearly {verdict} in {listing(others)}."
    return [text]


def _verdict(contrast: Contrast) -> str:
    gap = contrast.difference
    if not gap or gap.low <= 0 <= gap.high:
        return "cannot tell"
    return "better" if (gap.low > 0) == contrast.metric.higher_is_better else "worse"


def _contrast_table(outcome: Outcome) -> Table:
    first, second = outcome.scored[0].model.name, outcome.scored[-1].model.name
    rows = [
        [
            one.words[0].upper() + one.words[1:],
            *(with_interval(score, digits=digits_of(one.metric)) for score in one.scores),
            with_interval(one.difference, "+", digits_of(one.metric)),
            _verdict(one),
        ]
        for one in outcome.contrasts
    ]
    if outcome.job.settings.federation:
        how = "Real sites send only sums, which cannot be paired, so these intervals are wider."
    else:
        how = "A difference's interval is from a paired bootstrap over patients."
    note = f"{how} The rest of this page is about {first}."
    if outcome.scored[0].results and outcome.scored[0].results.overall.task.gives_probabilities:
        note = f"Each model is at its own threshold. {note}"
    return Table("The two models", ["", first, second, "Difference", first + " is"], rows, [note])


def _models_table(outcome: Outcome) -> Table:
    rows = []
    for scored in outcome.scored:
        about, exported = scored.model.about, scored.model.exported
        threshold = (
            f"{exported.threshold:.4g} for {exported.positive}" if exported.positive else "none"
        )
        method = f"{about.settings['method']} on {about.settings['model']}"
        rows.append([scored.model.name, method, about.run or "", about.date, threshold])
    return Table("What was scored", ["Model", "Method", "Run", "Exported", "Threshold"], rows)


def _write_page(
    out: Path, outcome: Outcome, report: ScoreReport | None, numbers: dict[str, Any]
) -> None:
    parts: list[Part] = [_contrast_table(outcome)]
    if report:
        parts += [*report.lead_parts(), *report.parts()]
    else:
        for scored in outcome.scored:
            own = subgroup_report.parts_without_sums(scored.sites, outcome.options)
            is_second = scored is not outcome.scored[0]
            parts += [
                replace(part, title=f"{part.title}: {scored.model.name}") if is_second else part
                for part in own
            ]
    parts += [cohort_table(outcome.cohorts), _models_table(outcome)]
    settings = outcome.job.settings
    where = listing(outcome.cohorts, most=4) if settings.federation else Path(settings.data).name
    title = f"{' and '.join(scored.model.name for scored in outcome.scored)} on {where}"
    notes = [f"Note: {note}" for note in outcome.notes]
    lead = [*notes, *counting_notes(outcome.job.examples), *links_to_cases(out)]
    write_page(out / PAGE, title, lead, parts, numbers["warnings"], numbers["summary"])
