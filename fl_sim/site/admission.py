"""The checks that a job passes on a real site, before anything is imported, fetched or sent."""

from collections.abc import Sequence

import numpy as np

from fl_sim.aggregation.registry import AGGREGATORS
from fl_sim.data.selections import ClientData, label_codes
from fl_sim.methods.registry import METHODS, fine_tunes, methods
from fl_sim.models.naming import MINI, is_own, timm_config
from fl_sim.privacy.validation import require_sound_settings
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import Instruction
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import is_pickle, is_weights_file, is_weights_path
from fl_sim.site.policy import Policy, RefusalError
from fl_sim.tasks.registry import task_for
from fl_sim.training.fingerprints import argument_files
from fl_sim.training.method import Method
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.phases import Outline
from fl_sim.utils.errors import InputError, listing, suggestion
from fl_sim.utils.names import file_name


def check_names(policy: Policy) -> None:
    """Check the policy's method names.

    A misspelt method would be refused in every run, and the site's administrator would not see why.
    """
    for name in policy.methods or ():
        if name not in METHODS and not is_own(name):
            hint = suggestion(name, METHODS)
            raise InputError(f"the policy names the unknown method '{name}'. {hint}")


def refuse_servers_code(settings: Settings) -> None:
    """Refuse pickles and custom networks, which could run the server's code, under any policy."""
    for value in (settings.weights, *settings.method_args.values()):
        if is_pickle(str(value)):
            raise InputError(f"this site loads only safetensors files, and was told '{value}'.")
    arguments = settings.method_args.values() if methods.is_built_in(settings) else ()
    for value in (settings.model, *arguments):
        if is_own(str(value)):
            raise InputError(f"this site builds only timm's networks, not '{value}'.")
    if settings.own_augmentation:
        raise InputError(f"this site calls no function such as '{settings.own_augmentation}'.")


def admit(job: Job, policy: Policy) -> None:
    """Run every check that does not need to import one of the site's own methods."""
    policy.require_method(job.settings.method)
    require_sound_settings(job.settings, METHODS, AGGREGATORS)
    task_for(job.settings).check_settings(job.settings)
    if job.settings.clients != len(job.clients) or (job.settings.scope == "pooled"):
        raise InputError("the run's settings contradict its sites.")  # they size shared noise
    require_plain_id(job)
    admit_model(job, policy)
    policy.require_privacy(job.settings, fine_tunes(job.settings))


def require_plain_id(job: Job) -> None:
    if job.run_id and file_name(job.run_id) != job.run_id:  # two runs could share a folder
        raise InputError("a run's id must be of lower-case letters and digits.")


def admit_model(job: Job, policy: Policy) -> None:
    """Refuse a method or weights that the policy does not accept, without importing the method."""
    policy.require_method(job.settings.method)
    method = methods.create(job.settings) if methods.is_built_in(job.settings) else Method()
    require_weights(method, job, policy)


def require_weights(method: Method, job: Job, policy: Policy) -> None:
    """Refuse any weights that are not in a safe format, or that the policy does not accept."""
    for weights, model in method.pretrained_weights(Outline.of(job)):
        if is_weights_path(weights) and not is_weights_file(weights):
            raise InputError(f"this site loads only safetensors files, and was told '{weights}'.")
        hub_id = timm_config(model).hf_hub_id if weights == "pretrained" and model != MINI else None
        policy.require_weights(weights, hub_id or weights)
    for file in argument_files(job.settings).values():
        policy.require_weights(file)


def require_planned_round(instruction: Instruction, runner: ModelRunner) -> None:
    """Refuse a round that is not part of the run that was approved or reserved."""
    assert instruction.round_info is not None
    first_round = 1
    for phase in runner.phases.values():
        if instruction.job.run_id and instruction.round_info.phase == phase.name:
            if first_round <= instruction.round_info.round < first_round + phase.rounds:
                return
            break
        first_round += phase.rounds
    raise RefusalError(
        f"binds a run to its terms, and round {instruction.round_info.round} is not in them."
    )


def require_classes(job: Job, site_classes: tuple[str, ...]) -> None:
    """Refuse a job that omits a class, since that would single out the patients who have it."""
    if (label_codes(job.classes, site_classes) < 0).any():
        raise RefusalError(
            f"needs a run to have all of this site's classes: {listing(site_classes)}."
        )


def require_counts(data: ClientData, job: Job, policy: Policy) -> None:
    """Refuse a run that would have to report a count below the policy's `min-count`."""
    rule = f"reports no count below {policy.min_count}"
    for split, images in data.items():
        if not policy.allows_counts([len(np.unique(images.patients()))]):
            raise RefusalError(
                f"{rule}, and its {split} split is smaller. Choose another `test-fraction`, "
                "`val-fraction` or `subset`."
            )
    settings = job.settings
    sender = "a closed-form head" if settings.starts_in_closed_form else ""
    if METHODS.get(settings.method, Method).sends_class_statistics:
        sender = settings.method
    sends_classes = sender and settings.scope == "federated"
    if (
        sends_classes
        and not job.settings.epsilon
        and not policy.allows_counts(_class_counts(data, job.classes))
    ):
        raise RefusalError(
            f"{rule}, and {sender} sends each class's count and sum of features. "
            "One of its classes has fewer training images."
        )


def _class_counts(data: ClientData, classes: Sequence[str]) -> list[int]:
    counts: list[int] = np.bincount(data["train"].of_each_class(classes)[1]).tolist()
    return counts


def within_policy(evaluation: Evaluation, policy: Policy, settings: Settings) -> Evaluation:
    """Withhold the results that would reveal a count below the policy's `min-count`.

    Nearly every count in a histogram is 1, and class-averaged scores can be solved for the class
    counts.
    """
    if policy.min_count == 1:
        return evaluation
    by_class = {metric.name for metric in task_for(settings).metrics if metric.reveals_counts}
    hidden = {"test": by_class, "val": by_class - {settings.select_by.replace("-", "_")}}
    scores = {}
    for split, names in hidden.items():
        split_scores = getattr(evaluation, split)
        if split_scores:
            scores[split] = split_scores | dict.fromkeys(sorted(names))
    why = (
        f"the site's policy (min-count = {policy.min_count}) withholds its results by class, so "
        "the overall scores leave it out."
    )
    warning = f"{why} {evaluation.warning}".strip()
    return evaluation.model_copy(update=scores | {"sums": {}, "warning": warning})
