"""The run or the export that `init-from` names, and the settings that follow from it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fl_sim.methods.registry import methods
from fl_sim.models.export_format import DESCRIPTION_FILE, Description, read_description
from fl_sim.protocol.lineage import Ancestor
from fl_sim.protocol.plan import Plan
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.summary import load_summary
from fl_sim.settings.fields import RawSettings, Settings, setting_info, validate
from fl_sim.settings.layers import merge
from fl_sim.settings.metadata import DATA, METHOD, MODEL, PRIVACY, REPORT, SPLIT, TRAINING
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import natural_order

_NEVER_INHERITED = ("init_from", "head_init", "cache_dir", "blind_split", "folds", "fold")


@dataclass(frozen=True)
class EarlierModel:
    """A finished run or an exported model, from which another run starts."""

    path: Path
    settings: Settings
    classes: tuple[str, ...]
    ancestors: tuple[Ancestor, ...]
    """The models that it descends from, and last itself."""
    plan: Plan | None
    """Its plan, unless it is an export."""

    @classmethod
    def named_by(cls, settings: Settings) -> Self:
        path = Path(settings.init_from)
        if (path / DESCRIPTION_FILE).is_file():
            if settings.federation:
                raise InputError(
                    "on real sites, `init-from` must be an earlier run, whose split and private "
                    f"weights the sites keep. {path} is an export."
                )
            about = read_description(path)
            ancestors = (*about.ancestors, about.as_ancestor())
            return cls(path, _settings_of_export(about), about.classes, ancestors, None)
        folder = RunFolder(path)
        if not folder.plan_file.is_file():
            raise InputError(f"init-from = {path} is not a run's folder, nor an exported model's.")
        if settings.out and Path(settings.out).resolve() == path.resolve():
            raise InputError("`out` is the run that `init-from` names. Give the new run its own.")
        plan, summary = folder.read_plan(), load_summary(folder)
        if summary.get("status") != "completed":
            raise InputError(f"{path} has not finished. Run its command again to resume it.")
        own = Ancestor(
            run=plan.job.run_id,
            round=summary["reported_round"],
            method=plan.settings.method,
            on_sites=bool(plan.settings.federation),
            has_noise=bool(plan.settings.epsilon),
            epsilon=plan.settings.epsilon,
            delta=plan.settings.delta if plan.settings.epsilon else None,
        )
        trained = plan.settings.model_copy(update={"image_size": plan.job.image_size})
        return cls(path, trained, plan.job.classes, (*plan.job.ancestors, own), plan)

    def inherited_by(self, given: Settings) -> RawSettings:
        """Choose the settings that a new run takes over, unless it gives its own."""
        earlier = self.settings
        groups = [DATA, SPLIT, MODEL, PRIVACY, REPORT]
        if "method" not in given.model_fields_set or given.method == earlier.method:
            groups += [METHOD, TRAINING]
        keys = {key for key in earlier.model_fields_set if setting_info(key).group in groups}
        keys = (keys | {"seed"}) - {*_NEVER_INHERITED, *self._unsuited(given)}
        # A default that was never chosen must not pass for a choice.
        at_defaults = keys - earlier.model_dump(include=keys, exclude_defaults=True).keys()
        keys -= {key for key in at_defaults if setting_info(key).group != TRAINING}
        inherited = earlier.model_dump(include=keys)
        if METHOD in groups:
            inherited |= {"method": earlier.method, "method_args": _chosen_arguments(earlier)}
        return inherited

    def _unsuited(self, given: Settings) -> list[str]:
        """List the settings of the earlier data that do not carry over to the new."""
        earlier, unsuited = self.settings, []
        if earlier.has_named_clients or given.federation:
            unsuited += ["clients", "alpha", "shards"]
        if earlier.federation or given.federation:
            unsuited.append("partition")
        if "data" in given.model_fields_set and given.data != earlier.data:
            unsuited.append("image_root")
            if Path(given.data).is_dir() != Path(earlier.data).is_dir():
                unsuited.append("columns")
        if given.federation and not earlier.federation:
            unsuited += [key for key in Settings.model_fields if setting_info(key).local]
        return unsuited


def with_earlier_settings(given: Settings) -> Settings:
    """Fill in what a run does not give from the model that it starts from, if there is one."""
    if not given.init_from:
        return given
    inherited = EarlierModel.named_by(given).inherited_by(given)
    return validate(merge(inherited, given.model_dump(include=given.model_fields_set)))


def ancestors_of(settings: Settings) -> tuple[Ancestor, ...]:
    return EarlierModel.named_by(settings).ancestors if settings.init_from else ()


def _settings_of_export(about: Description) -> Settings:
    is_listed = about.declared_classes or list(about.classes) != natural_order(about.classes)
    return validate(
        about.settings
        | about.input_settings
        | {"server_data": "", "positive": about.positive_classes}
        | {"classes": about.classes if is_listed else ()}
    )


def _chosen_arguments(settings: Settings) -> RawSettings:
    """Drop the defaults that a run has recorded among its method's arguments."""
    if not methods.is_built_in(settings):
        return dict(settings.method_args)
    defaults = {field.name: field.default for field in dataclasses.fields(methods.find(settings))}
    return {
        name: value
        for name, value in settings.method_args.items()
        if name == "form" or value != defaults.get(name)
    }
