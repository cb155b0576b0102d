"""Planning a run on real sites, which must first agree on class names and on the model."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fl_sim.data.checks import classes as class_checks
from fl_sim.data.checks.splits import diagnose_grey_levels
from fl_sim.data.checks.volumes import diagnose_sites_volumes
from fl_sim.data.partitions.partitioning import take_target, thinned_domains
from fl_sim.data.partitions.samples import ClientSplit
from fl_sim.data.selections import ClientData, select, unknown_classes
from fl_sim.models.naming import MINI_MAX_IMAGE_SIZE, fixed_image_size
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.plan import SERVER, Leaks, Plan, SplitSizes
from fl_sim.protocol.privacy import Limit
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.runs.execute.resuming import refuse_changes, settings_changes
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.earlier_model import EarlierModel
from fl_sim.runs.plan.planning import Prepared, make_job, plan_job
from fl_sim.runs.plan.site_limits import with_limit_warnings
from fl_sim.runs.plan.splitting import load_server_data, require_bags_if_needed
from fl_sim.settings.fields import Settings
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.training.fingerprints import specs_digest
from fl_sim.training.inputs import open_for_model
from fl_sim.utils.diagnostics import Diagnostic, clients_of, messages
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, natural_order, unify

Ask = Callable[[str, Job], dict[str, SiteInfo]]
"""A function that sends a kind of query to a job's sites, and returns their replies."""


def plan_on_sites(settings: Settings, sites: list[str], ask: Ask) -> Prepared:
    """Plan a run on real sites.

    A run that resumes keeps its sites and classes, whichever sites were added, revoked or lost.
    """
    folder = RunFolder(Path(settings.out))
    earlier = folder.resumable_plan()
    if earlier:
        clients = earlier.job.clients
    else:
        clients = tuple(site for site in sites if name_key(site) != name_key(settings.target))
    notes = _check_settings(settings, clients)
    settings = settings.model_copy(update={"clients": len(clients), "partition": "domain"})
    stopped = None if earlier else _stopped_in_first_round(folder, settings, clients)
    if stopped:
        # It keeps its id, and with that its approvals, unless it has become another run.
        prepared = _plan_with_sites(settings, clients, notes, stopped, ask)
        has_same_code = prepared.plan.job.method_code == stopped.job.method_code
        if has_same_code and prepared.plan.fingerprints == stopped.fingerprints:
            return prepared
    return _plan_with_sites(settings, clients, notes, earlier, ask)


def _stopped_in_first_round(
    folder: RunFolder, settings: Settings, clients: tuple[str, ...]
) -> Plan | None:
    """Return the stored plan of the same run, if it stopped before it committed a round."""
    if not folder.plan_file.exists():
        return None
    plan = folder.read_plan()
    if plan.own_loop or plan.limits:  # under a limit, it was cancelled if it holds no reservation
        return None
    if plan.job.clients != clients or settings_changes(plan.settings, settings):
        return None
    return plan


def _plan_with_sites(
    settings: Settings, clients: tuple[str, ...], notes: list[str], earlier: Plan | None, ask: Ask
) -> Prepared:
    """Ask the sites to join a new job or the earlier one, and plan from their replies."""
    job = _resumed_job(settings, clients, earlier) if earlier else _new_job(settings, clients, ask)
    score_options(job)  # it raises if `positive` does not suit the classes
    server = _target_images(job) | load_server_data(settings, job.image_size, job.classes)
    joined = ask("join", job)
    split_sizes = {
        site: info.split_sizes
        for site, info in joined.items()
        if info.split_sizes and info.split_sizes.n_train
    }
    fingerprints = {f"images of {site}": info.images for site, info in joined.items()}
    limits = {site: info.limit for site, info in sorted(joined.items()) if info.limit}
    if earlier:
        split_sizes = earlier.split_sizes | split_sizes
        limits = earlier.limits | limits
        disclosed = {key: digest for key, digest in fingerprints.items() if digest}
        fingerprints = earlier.fingerprints | disclosed
    else:
        job = _with_site_limits(job, joined, limits)
        for site, noised_sizes in job.sizes.items():
            split_sizes[site] = SplitSizes.from_noised(noised_sizes, limits[site].unit)
    diagnostics = [*_site_diagnostics(job, joined), *diagnose_sites_volumes(job.volumes)]
    warnings = messages(diagnostics, "warning")
    split_sizes = dict(sorted(split_sizes.items()))
    plan, initial = plan_job(job, split_sizes, server, fingerprints, notes, warnings, limits=limits)
    for site, info in joined.items():
        _check_site(site, info, plan)
    data_checks = {
        "one_class_clients": clients_of(diagnostics, class_checks.ONE_CLASS),
        "allowed": {site: info.allows for site, info in sorted(joined.items())},
        "leaks": Leaks(count=sum(info.leaked for info in joined.values())),
    }
    plan = with_limit_warnings(plan.model_copy(update=data_checks))
    return Prepared(plan, {SERVER: server}, initial)


def _check_site(site: str, info: SiteInfo, plan: Plan) -> None:
    """Refuse a site that has no training images, or whose model differs from the server's."""
    if site not in plan.split_sizes:
        raise InputError(f"site '{site}' has no training images.")
    if info.layout != specs_digest(plan.tensors):
        raise InputError(
            f"site '{site}' builds a model with other tensors. "
            "Install the same timm and the same method there."
        )
    if info.weights != plan.fingerprints["weights"]:
        raise InputError(
            f"site '{site}' has other pretrained weights than the server. Give it the same file."
        )


def _site_diagnostics(job: Job, joined: dict[str, SiteInfo]) -> Iterator[Diagnostic]:
    with_other_code = [site for site, info in joined.items() if info.code != job.method_code]
    if with_other_code:
        text = f"the method's code differs from the server's on {listing(with_other_code)}."
        yield Diagnostic.warning("other-code", text)
    yield from diagnose_grey_levels({site: info.grey_span for site, info in joined.items()})
    yield from class_checks.diagnose_class_names(job.classes)
    leaked = [f"{site} ({info.leaked:,})" for site, info in joined.items() if info.leaked]
    if leaked:
        text = (
            "test images have copies among the training or validation images, which inflates the "
            f"scores, on {listing(leaked)}. `fl-sim site` lists them there."
        )
        yield Diagnostic.warning("duplicates", text)
    unsplit = [site for site, info in joined.items() if info.lacks_earlier_run]
    if unsplit:
        text = (
            f"{listing(unsplit)} cannot keep the earlier run's split and private weights, so its "
            "training patients may now be test patients there, which inflates the scores."
        )
        yield Diagnostic.warning("unknown-earlier-split", text)
    classes_by_site = {site: info.classes for site, info in joined.items()}
    yield from task_for(job.settings).site_diagnostics(classes_by_site, job)


def _with_site_limits(job: Job, joined: dict[str, SiteInfo], limits: dict[str, Limit]) -> Job:
    """Record the sites' noised sizes, and which sites must add the whole noise themselves."""
    reported = {site: joined[site].sizes for site in limits}
    sizes = {site: noised for site, noised in reported.items() if noised}
    whole_noise = tuple(site for site, limit in limits.items() if not limit.allows_shared_noise)
    return job.model_copy(update={"sizes": sizes, "whole_noise": whole_noise})


def _resumed_job(settings: Settings, clients: tuple[str, ...], earlier: Plan) -> Job:
    refuse_changes(settings_changes(earlier.settings, settings), RunFolder(Path(settings.out)))
    job = make_job(settings, earlier.job.classes, clients, earlier.job.image_size)
    kept = ("run_id", "noise", "sizes", "whole_noise", "examples", "volumes")
    return job.model_copy(update={key: getattr(earlier.job, key) for key in kept})


def _new_job(settings: Settings, clients: tuple[str, ...], ask: Ask) -> Job:
    """Make a job whose classes and image size follow from the sites' descriptions."""
    fixed_size = fixed_image_size(settings)
    # Plan with placeholders first, so that a mistake shows before any site is waited for.
    earlier_classes = EarlierModel.named_by(settings).classes if settings.init_from else ()
    draft_classes = settings.classes or earlier_classes or ("0", "1")
    draft = make_job(settings, draft_classes, clients, fixed_size or MINI_MAX_IMAGE_SIZE)
    plan_job(draft, {}, {}, {}, [])
    described = ask("describe", draft)
    classes_by_site = {site: info.classes for site, info in described.items()}
    classes = agree_on_classes(classes_by_site, settings.classes, task_for(settings).order_classes)
    largest_size = min(MINI_MAX_IMAGE_SIZE, max(info.image_size for info in described.values()))
    kinds = {info.examples: site for site, info in described.items()}
    if "volume" in kinds and len(kinds) > 1:
        other = kinds.get("image") or kinds["bag"]
        raise InputError(
            f"{kinds['volume']} has volumes, and {other} has 2D images. If those are DICOM "
            "slices, set `slices` to all, which joins them into series."
        )
    kind = max(kinds, key=lambda kind: kind != "image")
    require_bags_if_needed(settings, kind)
    form = VolumeForm.of_all((site, one.volumes) for site, one in described.items() if one.volumes)
    return make_job(settings, classes, clients, fixed_size or largest_size, kind, form)


def _check_settings(settings: Settings, clients: tuple[str, ...]) -> list[str]:
    """Refuse settings that real sites cannot use, and return a note on those that they ignore."""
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
    simulation_only = ["clients", "alpha"]
    if not settings.target:
        simulation_only.append("data")
    ignored = [key for key in simulation_only if key in given]
    if not ignored:
        return []
    return [f"real sites hold their own data, so these are ignored: {listing(ignored)}."]


def agree_on_classes(
    classes_by_site: dict[str, tuple[str, ...]],
    declared: tuple[str, ...],
    order: Callable[[set[str]], Sequence[str]] = natural_order,
) -> tuple[str, ...]:
    """Return the declared classes, or else those that at least two sites have.

    A name that only one site has may be a typo, so it is refused.
    """
    site_counts = Counter(unify([name for names in classes_by_site.values() for name in names]))
    min_sites = min(2, len(classes_by_site))
    common = [name for name, count in site_counts.items() if count >= min_sites]
    classes = declared or tuple(order(set(common)))
    for site, names in sorted(classes_by_site.items()):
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
    """Load the target domain's images, which the server tests itself."""
    if not job.settings.target:
        return {}
    images, _ = open_for_model(job.settings.model_copy(update={"image_size": job.image_size}))
    task_for(job.settings).check_labels(images, job.classes, job.settings.data, job.settings)
    domains = thinned_domains(images.samples(False), job.settings)
    empty = np.empty(0, np.int64)
    return select(images, ClientSplit(empty, empty, take_target(domains, job.settings.target)))
