"""The exported models of an evaluation, and the job of scoring them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_sim.export.standalone import ExportedModel, load
from fl_sim.io.tensors import Tensors
from fl_sim.models.export_format import Description
from fl_sim.protocol.job import Job
from fl_sim.protocol.lineage import Ancestor
from fl_sim.protocol.queries import ModelSpec
from fl_sim.runs.folder import RunFolder
from fl_sim.settings.fields import RawSettings, setting_info, validate
from fl_sim.settings.metadata import DATA
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.training.inference import output_order
from fl_sim.utils.errors import InputError

GivenModel = ExportedModel | str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    """An exported model, under the name that the report gives it."""

    name: str
    exported: ExportedModel
    spec: ModelSpec
    folder: Path | None

    @property
    def about(self) -> Description:
        return self.exported.description

    @property
    def lineage(self) -> tuple[Ancestor, ...]:
        return *self.about.ancestors, self.about.as_ancestor()

    def tensors(self) -> Tensors:
        state = self.exported.network.state_dict()
        return {name: tensor.cpu().numpy() for name, tensor in state.items()}


def open_models(given: Sequence[GivenModel], raw: RawSettings) -> list[Model]:
    folders = [
        None if isinstance(one, ExportedModel) else Path(os.path.abspath(os.path.expanduser(one)))
        for one in given
    ]
    names = [folder.name if folder else "" for folder in folders]
    if len(set(names)) < len(names) or "" in names:
        names = ["the first model", "the second model"] if len(given) > 1 else ["the model"]
    models = []
    for name, one, folder in zip(names, given, folders, strict=True):
        if folder and RunFolder(folder).plan_file.is_file():
            raise InputError(
                f"{folder} is a run. Take its model with `fl-sim export`, and score that."
            )
        exported = load(folder) if folder else one
        assert isinstance(exported, ExportedModel)
        models.append(Model(name, exported, _spec(exported.description, raw), folder))
    return models


def evaluation_job(models: Sequence[Model], raw: RawSettings) -> Job:
    """Make the job of the results, by default with the first model's classes and `positive`."""
    first = models[0]
    defaults = {
        "positive": first.about.positive_classes,
        "classes": first.about.classes if first.about.declared_classes else (),
    }
    settings = validate(first.spec.job.settings.model_dump() | defaults | raw)
    settings = settings.model_copy(
        update={"classes": task_for(settings).complete_classes(settings.classes)}
    )
    classes = settings.classes or first.about.classes
    job = first.spec.job.model_copy(
        update={"settings": settings, "classes": classes, "clients": ()}
    )
    for model in models:
        if model.spec.job.settings.task != settings.task:
            raise InputError(f"{first.name} and {model.name} are for different tasks.")
        output_order(job, model.spec)
    if not task_for(settings).table_shapes(len(classes)):
        raise InputError(f"there is no evaluation for {len(classes):,} classes.")
    score_options(job)
    return job


def _spec(about: Description, raw: RawSettings) -> ModelSpec:
    """Describe a model, with the given settings for reading the data in place of its own."""
    reading = {key: value for key, value in raw.items() if setting_info(key).group == DATA}
    reading.pop("classes", None)
    reading["subgroups"] = raw.get("subgroups", ())  # or their columns would be called unused
    training = about.facts.training if about.facts else {}
    origin = {key: training[key] for key in ("weights", "seed") if training.get(key)}
    settings = validate(about.settings | about.input_settings | origin | reading)
    job = Job(
        run_id="",
        settings=settings,
        classes=about.classes,
        clients=about.clients,
        image_size=about.preprocessing.side,
        examples=about.examples,
        volumes=about.volumes,
    )
    height, width = about.stored_size
    lineage = (*about.ancestors, about.as_ancestor())
    return ModelSpec(
        job=job,
        phase=about.phase,
        client=about.client,
        stored_size=height if height == width else about.preprocessing.side,
        threshold=about.threshold,
        runs=tuple(ancestor.run for ancestor in lineage),
    )
