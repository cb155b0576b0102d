"""Planning a run on real sites, which must first agree on class names and on the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fl_sim.data.checks import classes as class_checks
from fl_sim.data.checks.splits import about_grey_levels
from fl_sim.data.partitions.partitioning import take_target, thinned_domains
from fl_sim.data.partitions.samples import ClientSplit
from fl_sim.data.selections import ClientData, select, unknown_classes
from fl_sim.models.naming import MINI_MOST_SIDE, fixed_side
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.plan import SERVER, Leaks, Plan, SplitSizes
from fl_sim.protocol.privacy import Limit
from fl_sim.runs.execute.resuming import refuse_changes, settings_changes
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.planning import Prepared, make_job, plan_job
from fl_sim.runs.plan.site_limits import with_remarks_on_limits
from fl_sim.runs.plan.splitting import servers_own_images
from fl_sim.settings.fields import Settings
from fl_sim.tasks.registry import task_for
from fl_sim.training.fingerprints import specs_digest
from fl_sim.training.inputs import open_for_model
from fl_sim.utils.diagnostics import Diagnostic, clients_of, messages
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, natural_order, unify

Ask = Callable[[str, Job], dict[str, SiteInfo]]


def plan_on_sites(settings: Settings, sites: list[str], ask: Ask) -> Prepared:
    """A run that resumes keeps its sites and classes, whoever has been added, revoked or lost."""
    folder = RunFolder(Path(settings.out))
    earlier = folder.begun_plan()
    clients = tuple(site for site in sites if name_key(site) != name_key(settings.target))
    clients = earlier.job.clients if earlier else clients
    notes = _check_settings(settings, clients)
    settings = settings.model_copy(update={"clients": len(clients), "partition": "domain"})
    if not earlier and (stopped := _stopped_in_first_round(folder, settings, clients)):
        # It keeps its id, and with that its approvals, unless it has become another run.
        prepared = _agree(settings, clients, notes, stopped, ask)
        has_its_code = prepared.plan.job.method_code == stopped.job.method_code
        if has_its_code and prepared.plan.fingerprints == stopped.fingerprints:
            return prepared
    return _agree(settings, clients, notes, earlier, ask)


def _stopped_in_first_round(
    folder: RunFolder, settings: Settings, clients: tuple[str, ...]
) -> Plan | None:
    if not folder.plan_file.exists():
        return None
    plan = folder.read_plan()
    if plan.own_loop or plan.limits:  # under a limit, it was cancelled if it holds no reservation
        return None
    if plan.job.clients != clients or settings_changes(plan.settings, settings):
        return None
    return plan


def _agree(
    settings: Settings, clients: tuple[str, ...], notes: list[str], earlier: Plan | None, ask: Ask
) -> Prepared:
    if earlier:
        refuse_changes(settings_changes(earlier.settings, settings), RunFolder(Path(settings.out)))
        job = make_job(settings, earlier.job.classes, clients, earlier.job.image_size)
        kept = ("run_id", "noise", "sizes", "whole_noise")
        job = job.model_copy(update={key: getattr(earlier.job, key) for key in kept})
    else:
        job = _new_job(settings, clients, ask)
    server = _target_images(job) | servers_own_images(settings, job.image_size, job.classes)
    joined = ask("join", job)
    split_sizes = {
        site: held for site, one in joined.items() if (held := one.split_sizes) and held.n_train
    }
    images = {f"images of {site}": one.images for site, one in joined.items()}
    limits = {site: one.limit for site, one in sorted(joined.items()) if one.limit}
    if earlier:
        split_sizes, limits = earlier.split_sizes | split_sizes, earlier.limits | limits
        images = earlier.fingerprints | {key: one for key, one in images.items() if one}
    else:
        job = _within_limits(job, joined, limits)
        split_sizes |= {
            s: SplitSizes.from_noised(one, limits[s].unit) for s, one in job.sizes.items()
        }
    diagnostics = list(_about_sites(job, joined))
    warnings = messages(diagnostics, "warning")
    split_sizes = dict(sorted(split_sizes.items()))
    plan, initial = plan_job(job, split_sizes, server, images, notes, warnings, limits=limits)
    for site, one in joined.items():
        if site not in split_sizes:
            raise InputError(f"site '{site}' has no training images.")
        if one.layout != specs_digest(plan.tensors):
            raise InputError(
                f"site '{site}' builds a model with other tensors. "
                "Install the same timm and the same method there."
            )
        if one.weights != plan.fingerprints["weights"]:
            raise InputError(
                f"site '{site}' has other pretrained weights than the server. "
                "Give it the same file."
            )
    doubts = {
        "one_class_clients": clients_of(diagnostics, class_checks.ONE_CLASS),
        "leaks": Leaks(count=sum(one.leaked for one in joined.values())),
    }
    plan = with_remarks_on_limits(plan.model_copy(update=doubts))
    return Prepared(plan, {SERVER: server}, initial)


def _about_sites(job: Job, joined: dict[str, SiteInfo]) -> Iterator[Diagnostic]:
    if unlike := [site for site, one in joined.items() if one.code != job.method_code]:
        text = f"the method's code differs from the server's on {listing(unlike)}."
        yield Diagnostic.warning("other-code", text)
    yield from about_grey_levels({site: one.grey_span for site, one in joined.items()})
    yield from class_checks.about_names(job.classes)
    if leaked := [f"{site} ({one.leaked:,})" for site, one in joined.items() if one.leaked]:
        text = (
            "test images have copies among the training or validation images, which inflates the "
            f"scores, on {listing(leaked)}. `fl-sim site` lists them there."
        )
        yield Diagnostic.warning("duplicates", text)
    held = {site: one.classes for site, one in joined.items()}
    yield from task_for(job.settings).site_diagnostics(held, job)


def _within_limits(job: Job, joined: dict[str, SiteInfo], limits: dict[str, Limit]) -> Job:
    sizes = {site: own for site in limits if (own := joined[site].sizes)}
    whole_noise = tuple(site for site, one in limits.items() if not one.allows_shared_noise)
    return job.model_copy(update={"sizes": sizes, "whole_noise": whole_noise})


def _new_job(settings: Settings, clients: tuple[str, ...], ask: Ask) -> Job:
    # With stand-ins for what only the sites know, a mistake shows before anyone is waited for.
    side = fixed_side(settings)
    draft = make_job(settings, settings.classes or ("0", "1"), clients, side or MINI_MOST_SIDE)
    plan_job(draft, {}, {}, {}, [])
    described = ask("describe", draft)
    classes = agree_on_classes(
        {site: one.classes for site, one in described.items()}, settings.classes
    )
    largest = min(MINI_MOST_SIDE, max(one.image_size for one in described.values()))
    return make_job(settings, classes, clients, side or largest)


def _check_settings(settings: Settings, clients: tuple[str, ...]) -> list[str]:
    if not clients:
        raise InputError(
            f"{settings.federation} has no site to train on. Add one with `fl-sim provision`."
        )
    if settings.server_fraction:
        raise InputError("on real sites, server-data must be a path: no image leaves a site.")
    given = settings.model_fields_set
    if settings.target and not ("data" in given and settings.data):
        raise InputError(
            "the server tests the target itself: "
            f"give `data` with a folder {settings.target}/ in it."
        )
    unused = [
        key for key in ("clients", "alpha", *(() if settings.target else ("data",))) if key in given
    ]
    return (
        [f"real sites hold their own data, so these are ignored: {listing(unused)}."]
        if unused
        else []
    )


def agree_on_classes(
    held: dict[str, tuple[str, ...]], declared: tuple[str, ...]
) -> tuple[str, ...]:
    """Unless `classes` lists them, a class counts if two sites have it: one alone may be a slip."""
    holders = Counter(unify([name for names in held.values() for name in names]))
    classes = declared or tuple(
        natural_order(name for name, sites in holders.items() if sites >= min(2, len(held)))
    )
    for site, names in sorted(held.items()):
        for name in unknown_classes(names, classes, bool(declared)):
            raise InputError(
                f"site '{site}' has the class '{name}', "
                f"which the federation lacks ({listing(classes)}).\n"
                f"Rename data/{site}/{name}, or add it to `classes`."
            )
    if len(classes) < 2:
        raise InputError(
            f"the sites have only the class {listing(classes)}. Classifying needs two or more."
        )
    return classes


def _target_images(job: Job) -> ClientData:
    if not job.settings.target:
        return {}
    images, _ = open_for_model(job.settings.model_copy(update={"image_size": job.image_size}))
    task_for(job.settings).check_labels(images, job.classes, job.settings.data, job.settings)
    domains, none = thinned_domains(images.samples(False), job.settings), np.empty(0, np.int64)
    return select(images, ClientSplit(none, none, take_target(domains, job.settings.target)))
