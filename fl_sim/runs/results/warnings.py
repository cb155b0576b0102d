"""The warnings that go out with a result."""

from typing import Any

import numpy as np

from fl_sim.metrics import scores
from fl_sim.metrics.noised import NoisedState
from fl_sim.objectives.registry import objective_for
from fl_sim.objectives.tallies import never_predicted, outcomes
from fl_sim.protocol.plan import SERVER
from fl_sim.server.state import State
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.server.totals import overall_scores, summed, unpacked
from fl_sim.utils.errors import listing, plural

Records = list[dict[str, Any]]

_DIVERGED_LOSS = 3  # times that of the first round, and that of guessing
_USELESS_AUC = 55
_HUGE_TEST_LOSS = 10  # times that of guessing


def warnings_about(state: State, records: Records) -> list[str]:
    checks = (
        _survivors,
        _left_out,
        _out_of_line,
        _rising_loss,
        _huge_test_loss,
        _of_the_method,
        _useless_findings if state.plan.settings.is_multi_label else _useless,
        _drowned_in_noise,
        _untrained,
    )
    return [*state.plan.warnings, *(text for check in checks for text in check(state, records))]


def _survivors(state: State, records: Records) -> list[str]:
    held, scored = state.plan.split_sizes, state.checkpoint.evaluations
    tested = [name for name in held if held[name].n_test]
    drowned = {name for name in state.plan.limits if name in scored and not scored[name].test}
    if not (lost := [name for name in tested if name not in scored or name in drowned]):
        return []
    return [
        f"the means are over {len(tested) - len(lost)} of {len(held)} clients: the last round has "
        f"no score for {listing(lost)}."
    ]


def _left_out(state: State, records: Records) -> list[str]:
    return _by_client(records, "left_out", "was left out of")


def _out_of_line(state: State, records: Records) -> list[str]:
    return _by_client(records, "out_of_line", "was counted, but is suspect, in")


def _by_client(records: Records, key: str, verb: str, most: int = 8) -> list[str]:
    events: dict[str, dict[int, str]] = {}
    for record in records:
        for client, why in record.get(key, {}).items():
            events.setdefault(client, {})[record["round"]] = why
    lines = [
        f"{client} {verb} {plural('round', len(rounds))} {listing(map(str, rounds))}: "
        f"{rounds[min(rounds)].rstrip('.')}."
        for client, rounds in sorted(events.items())
    ]
    rest = [f"so were {len(lines) - most} more clients: see `{key}` in metrics.jsonl."]
    return lines[:most] + (rest if len(lines) > most else [])


def _guessing_loss(state: State) -> float:
    return objective_for(state.plan.settings).guessing_loss(len(state.plan.job.classes))


def _rising_loss(state: State, records: Records) -> list[str]:
    losses = [
        record["train_loss"]
        for record in records[: state.round or None]
        if record["train_loss"] is not None
    ]
    guessing = _guessing_loss(state)
    if not losses or losses[-1] <= _DIVERGED_LOSS * max(losses[0], guessing):
        return []
    return [
        f"the training loss rose from {losses[0]:.3g} to {losses[-1]:.3g}, so the run has "
        "diverged. A lower `lr` may help."
    ]


def _huge_test_loss(state: State, records: Records) -> list[str]:
    """The training loss misses a divergence in the first round, or in the server's last step."""
    tests = [one.test for one in state.checkpoint.evaluations.values() if one.test]
    loss, guessing = (
        mean_of_defined(one.get("loss") for one in tests),
        _guessing_loss(state),
    )
    if loss is None or loss <= _HUGE_TEST_LOSS * guessing:
        return []
    return [
        f"the mean test loss is {loss:.3g}, where guessing gives {guessing:.3g}, so the model has "
        "diverged or is grossly overconfident."
    ]


def _of_the_method(state: State, records: Records) -> list[str]:
    clients: dict[str, list[str]] = {}
    for name, evaluation in state.checkpoint.evaluations.items():
        if evaluation.warning:
            clients.setdefault(evaluation.warning, []).append(name)
    total = len(state.plan.split_sizes)
    return [
        f"on {len(names)} of {total} clients ({listing(names)}), {text}"
        for text, names in clients.items()
    ]


def _useless(state: State, records: Records) -> list[str]:
    plan, classes = state.plan, np.array(state.plan.job.classes)
    guessing, stuck = 0, []
    confusion = np.zeros((), np.int64)
    for name, evaluation in state.checkpoint.evaluations.items():
        if name != SERVER and (packed := evaluation.sums.get("test")):
            own = unpacked(plan, packed, whole=False)["confusion"]
            confusion, guessing = confusion + own, guessing + own.sum(axis=1).max()
            if np.count_nonzero(own.sum(axis=0)) == 1 < np.count_nonzero(own.sum(axis=1)):
                stuck.append(name)
    if not confusion.any():
        return []
    actual, predicted, hits = confusion.sum(axis=1), confusion.sum(axis=0), confusion.trace()
    if np.count_nonzero(predicted) == 1:
        return [f"the model predicts '{classes[predicted.argmax()]}' for every test image."]
    warnings = []
    if stuck:
        warnings.append(
            f"on {len(stuck)} of {len(plan.split_sizes)} clients ({listing(stuck)}), the model "
            "predicts one class for every test image."
        )
    if never := classes[never_predicted(confusion)].tolist():
        warnings.append(f"the model never predicts {listing(never)}, which the test images have.")
    if hits <= actual.max():
        baseline, guess = actual.max(), f"'{classes[actual.argmax()]}'"
    else:  # a model of a client's own could have learnt that much
        baseline, guess = guessing * plan.has_personal_models, "each client's commonest class"
    if hits <= baseline:
        warnings.append(
            f"the overall accuracy of {100 * hits / actual.sum():.1f}% is no better than the "
            f"{100 * baseline / actual.sum():.1f}% of always guessing {guess}."
        )
    return warnings


def _useless_findings(state: State, records: Records) -> list[str]:
    overall = overall_scores(state, "test")
    if not overall or overall.get("noised"):
        return []
    classes = np.array(state.plan.job.classes)
    confusion = np.array(overall["confusion"])
    _, fn, fp, tn = outcomes(confusion).T
    warnings = []
    if never := classes[never_predicted(confusion)].tolist():
        remedy = " Try `class-weights` balanced." * (state.plan.settings.class_weights == "none")
        warnings.append(
            f"the model never predicts {listing(never)}, which the test images have.{remedy}"
        )
    if always := classes[(fp > 0) & (tn + fn == 0)].tolist():
        warnings.append(f"the model predicts {listing(always)} for every test image.")
    if overall["auc"] is not None and overall["auc"] < _USELESS_AUC:
        warnings.append(f"the overall AUC is {overall['auc']:.1f}, and guessing gives 50.")
    return warnings


def _drowned_in_noise(state: State, records: Records) -> list[str]:
    """Noised counts cannot show which classes are never predicted, so this asks for less."""
    sums = summed(state, "test")
    if not isinstance(sums, NoisedState):
        return []
    guessing = 50 if state.plan.settings.is_multi_label else 100 / len(state.plan.job.classes)
    score = scores.balanced_accuracy(sums) if "confusion" in sums.tables else scores.accuracy(sums)
    if score and score.low > guessing:
        return []
    return [
        "the noised scores cannot show that the model does better than guessing. Each site can see "
        "its own exact scores, with `fl-sim report KIT`."
    ]


def _untrained(state: State, records: Records) -> list[str]:
    """`state` is the reported round's."""
    if not (
        state.plan.phases[-1].solves
        and records
        and records[-1]["phase"] != state.plan.phases[-1].name
    ):
        return []
    return [
        "no trained round beat the closed-form head on validation images, so that is the result."
    ]
