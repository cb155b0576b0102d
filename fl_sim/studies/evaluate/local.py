"""Scoring models on images that are on this machine."""

import logging
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fl_sim.data.cache import ImageCache
from fl_sim.data.checks.patients import diagnose_patients
from fl_sim.data.cohort import CohortCounter
from fl_sim.data.partitions.samples import positions_by_value
from fl_sim.data.selections import Selection, are_class_numbers
from fl_sim.data.split_record import SplitRecord, leave_out_seen
from fl_sim.data.subgroups import read_subgroups
from fl_sim.metrics.results import EvaluationResults, SiteDetails
from fl_sim.models.devices import choose_device, preserve_torch_state
from fl_sim.protocol.job import Job
from fl_sim.studies.evaluate.models import Model
from fl_sim.studies.evaluate.outcome import Outcome, Scored
from fl_sim.studies.evaluate.training_patients import find_splits
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.training.inference import compare_examples, open_for, predict_for
from fl_sim.utils.diagnostics import messages
from fl_sim.utils.errors import InputError, listing

log = logging.getLogger("fl_sim")

# They offer `axes`, which is the model's. A plane unlike its own has a warning of its own.
_ABOUT_PLANES = ("default-plane", "mixed-planes")


def score_here(
    job: Job, models: Sequence[Model], runs: Sequence[Path], given: Collection[str]
) -> Outcome:
    """Score the models on the data's images, but for those of patients who trained either.

    `given` has the settings that the user gave, and that are not a model's or a default.
    """
    settings, task = job.settings, task_for(job.settings)
    device = choose_device(settings.device)
    # The records are read first, since decoding changed data deletes the earlier images.
    record, unchecked = find_splits(models, runs)
    caches = [open_for(model.spec) for model in models]
    unlike = []
    for model, own_cache in zip(models, caches, strict=True):
        unlike += compare_examples(model.spec.job, own_cache)
    cache = caches[0]
    _check_labels(cache, job)
    numbering = [] if "classes" in given else _check_numbering(cache, job)
    subgroups = read_subgroups(cache, settings, task)
    indices, left_out = leave_out_seen(caches, record)
    if not len(indices):
        raise InputError(
            f"all {left_out.images:,} images are of patients who trained or validated the model. "
            "If these are other people with the same ids, set the ids apart, as with "
            "`--columns group=new-{patient_id}`."
        )
    unchecked += _partial_checks(models, caches, record)
    sites = _by_site(cache, indices, Path(settings.data).stem)
    units = cache.independent_units[indices]
    scored = []
    for model, own_cache in zip(models, caches, strict=True):
        log.info("scoring %s on %s %ss", model.name, f"{len(indices):,}", cache.example_kind)
        with preserve_torch_state():
            torch.set_num_threads(
                settings.threads if "threads" in given else torch.get_num_threads()
            )
            home = next(model.exported.parameters()).device
            images = Selection(own_cache, indices)
            predictions = predict_for(job, model.spec, model.exported.network, images, device)
            model.exported.to(home)
        if not np.isfinite(predictions.logits).all():
            raise InputError(f"the outputs of {model.name} are not finite. Was its folder edited?")
        predictions = replace(predictions, patients=units)
        results = EvaluationResults(
            job.classes,
            predictions,
            {site: predictions.subset(rows) for site, rows in sites.items()},
            options=score_options(job),
            subgroups=subgroups,
            names_patients="group" in cache.columns,
            threshold=predictions.threshold,
        )
        scored.append(Scored(model, results, SiteDetails()))
    diagnostics = [item for item in cache.diagnostics if item.code not in _ABOUT_PLANES]
    diagnostics += diagnose_patients(cache.samples(False), cache.columns.get("path", ()), settings)
    return Outcome(
        job,
        scored,
        cohorts={
            site: CohortCounter(Selection(cache, indices[rows]), job.classes).counts()
            for site, rows in sites.items()
        },
        left_out=left_out if record else None,
        is_checked=not unchecked,
        data_warnings=[*unchecked, *dict.fromkeys(unlike), *messages(diagnostics, "warning")],
        notes=[*numbering, *messages(diagnostics, "note")],
        cache=cache,
    )


def _check_labels(cache: ImageCache, job: Job) -> None:
    settings = job.settings
    try:
        task_for(settings).check_labels(cache, job.classes, settings.data, settings)
    except InputError as error:
        problem = str(error).partition("\n")[0].replace("the run lacks", "the model lacks")
        raise InputError(
            f"{problem}\nRename it, or leave its images out. If the labels are numbers, name them "
            "in order from 0 with `classes`."
        ) from error


def _check_numbering(cache: ImageCache, job: Job) -> list[str]:
    """Say how numbers were read as the model's classes, or refuse those that may start at 1."""
    if not are_class_numbers(job.classes, tuple(cache.classes)):
        return []
    numbers = sorted(map(int, cache.classes))
    reading = listing(f"{number} as {job.classes[number]}" for number in numbers)
    if numbers[0]:
        raise InputError(
            f"the labels are numbers and none is 0, so they may count from 1. To read {reading}, "
            f"give --classes {shlex.quote(','.join(job.classes))}. Otherwise, write their names."
        )
    return [f"read the label {reading}."]


def _partial_checks(
    models: Sequence[Model], caches: Sequence[ImageCache], record: SplitRecord | None
) -> Iterator[str]:
    """Warn where a record of the training patients cannot be matched with this data."""
    if not record:
        return
    has_ids = "group" in caches[0].columns
    if record.names_patients and not has_ids:
        yield (
            "this data names no patients, so only the very images that were trained on could be "
            "left out, and not other images of those patients. Give its `group`."
        )
    for model, cache in zip(models, caches, strict=True):
        if cache.size != model.about.stored_size and not (has_ids and record.names_patients):
            yield (
                f"could not check whether {model.name} was trained on these images, since they are "
                "stored at another size than its own were."
            )


def _by_site(cache: ImageCache, indices: np.ndarray, default: str) -> dict[str, np.ndarray]:
    """Find each site's rows among the scored images."""
    names = cache.columns.get("client") or cache.columns.get("domain")
    if not names:
        return {default: np.arange(len(indices))}
    return positions_by_value(np.array(names)[indices])
