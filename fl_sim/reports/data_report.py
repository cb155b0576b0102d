"""The output of `fl-sim data`: the split, its warnings, and a contact sheet."""

from pathlib import Path

import numpy as np
from PIL import Image

from fl_sim.data.cache import ImageCache
from fl_sim.data.checks.cohorts import Cohorts, diagnose_cohorts
from fl_sim.data.checks.splits import find_missing_classes
from fl_sim.data.selections import count
from fl_sim.protocol.job import counting_notes
from fl_sim.protocol.shared_folder import DATA_PAGE
from fl_sim.reports import page
from fl_sim.reports.cohort_report import cohort_numbers, cohort_plots, cohort_table
from fl_sim.reports.overlays import mask_gallery
from fl_sim.reports.table_formats import Table
from fl_sim.runs.execute.progress import describe_patients
from fl_sim.runs.plan.splitting import Split
from fl_sim.utils.diagnostics import messages
from fl_sim.utils.errors import listing, plural
from fl_sim.utils.terminal import aligned, printable

_MAX_DUPLICATES_PRINTED = 20
_MAX_STRIPS = 200
_MAX_MASK_GALLERIES = 12
_SAMPLES_PER_STRIP = 8
_SAMPLE_SIZE = 56


def as_json(split: Split) -> dict[str, object]:
    clients = {
        name: count(data).model_dump(exclude={"class_counts", "n_patients"})
        for name, data in split.clients.items()
    }
    patients = {} if split.patients is None else {"patients": split.patients}
    cohort = cohort_numbers(split.cohorts)
    return {"classes": list(split.classes), "clients": clients, **patients, "cohort": cohort}


def _clients_table(split: Split) -> Table:
    missing = find_missing_classes(split.clients, split.classes)
    rows = [
        [
            name,
            *(str(len(selection)) for selection in data.values()),
            listing(missing.get(name, ["none"]), most=4),
        ]
        for name, data in split.clients.items()
    ]
    server_sizes = [len(selection) for selection in split.server.values()]
    if any(server_sizes):
        rows.append(["(server and target)", *map(str, server_sizes), ""])
    return Table("Clients", ["client", "train", "val", "test", "classes missing from train"], rows)


def _overview(split: Split) -> str:
    total = sum(len(selection) for data in split.everyone().values() for selection in data.values())
    classes = f"{len(split.classes)} classes: {listing(split.classes, most=12)}"
    clients = f"{len(split.clients):,} {plural('client', len(split.clients))}"
    return f"{total:,} {split.cache.example_kind}s on {clients}, in {classes}"


def as_text(split: Split) -> str:
    table = _clients_table(split)
    duplicates = split.duplicates.lines()
    lines = [
        _overview(split),
        aligned([table.header, *table.rows]),
        describe_patients(split.patients, split.cache.example_kind),
    ]
    if split.settings.has_named_clients:
        lines.append(f"\n{sites_as_text(split.cohorts)}")
    lines += [f"duplicates: {copies}" for copies in duplicates[:_MAX_DUPLICATES_PRINTED]]
    if len(duplicates) > _MAX_DUPLICATES_PRINTED:
        lines.append(
            f"{DATA_PAGE} lists {len(duplicates) - _MAX_DUPLICATES_PRINTED} more duplicates."
        )
    return printable("\n".join(lines))


def _contact_sheets(split: Split) -> list[page.Part]:
    """Show a few training images of each class, and of each site."""
    trained = {name: data["train"] for name, data in split.clients.items()}
    cache = next(iter(trained.values())).cache
    if cache.masks:
        shown = list(trained.items())[:_MAX_MASK_GALLERIES]
        return [mask_gallery(f"Masks of {name}", images, split.classes) for name, images in shown]
    indices, labels = np.hstack(
        [images.of_each_class(split.classes) for images in trained.values()]
    )
    by_class = {
        split.classes[label]: indices[labels == label] for label in np.unique(labels)[:_MAX_STRIPS]
    }
    note = "Training images, as decoded. This page holds images: keep it on site."
    sheets: list[page.Part] = [page.Gallery("Contact sheet", _strips(cache, by_class), note)]
    if split.settings.has_named_clients:
        by_site = {name: images.indices for name, images in list(trained.items())[:_MAX_STRIPS]}
        sheets.append(page.Gallery("Contact sheet by site", _strips(cache, by_site)))
    return sheets


def _strips(cache: ImageCache, groups: dict[str, np.ndarray]) -> list[tuple[str, str]]:
    pictures = []
    for name, indices in groups.items():
        chosen = np.random.default_rng(0).permutation(indices)[:_SAMPLES_PER_STRIP]
        strip = np.concatenate(list(cache.pixels[chosen]), axis=1)
        picture = Image.fromarray(strip if strip.shape[2] == 3 else strip[..., 0])
        picture = picture.resize((len(chosen) * _SAMPLE_SIZE, _SAMPLE_SIZE), Image.Resampling.BOX)
        pictures.append((name, page.picture_url(picture)))
    return pictures


def write_page(split: Split) -> Path:
    """Write the page about the data, and return its path."""
    from fl_sim.reports import plots  # imported late, since --json draws nothing

    split_sizes = {name: count(data, split.classes) for name, data in split.clients.items()}
    picture = plots.split(split_sizes, split.classes)
    parts: list[page.Part] = [
        cohort_table(split.cohorts),
        *cohort_plots(split.cohorts),
        page.Plot("The split", picture, "Images of each class on each client; white is none."),
        _clients_table(split),
        Table("Duplicates", ["Copies of one image"], [[line] for line in split.duplicates.lines()]),
        *_contact_sheets(split),
    ]
    lead = [_overview(split), describe_patients(split.patients, split.cache.example_kind)]
    lead += counting_notes(split.cache.example_kind)
    lead += [f"Note: {note}" for note in split.notes]
    path = Path(split.settings.out) / DATA_PAGE
    page.write_page(path, "The data", lead, parts, all_warnings(split))
    return path


def all_warnings(split: Split) -> list[str]:
    """Add to a run's warnings any differences between real sites, which drawn clients lack."""
    cohorts = split.cohorts if split.settings.has_named_clients else {}
    return split.warnings + messages(diagnose_cohorts(cohorts), "warning")


def sites_as_json(cohorts: Cohorts, warnings: list[str]) -> dict[str, object]:
    classes = list(next(iter(cohorts.values())).classes)
    return {"classes": classes, "cohort": cohort_numbers(cohorts), "warnings": warnings}


def sites_as_text(cohorts: Cohorts) -> str:
    table = cohort_table(cohorts)
    return printable("\n".join([aligned([table.header, *table.rows]), *table.notes]))


def write_sites_page(out: Path, cohorts: Cohorts, warnings: list[str]) -> Path:
    """Write the page about real sites' data, and return its path."""
    lead = [f"What {len(cohorts):,} sites have said of their data. No image has left a site."]
    parts = [cohort_table(cohorts), *cohort_plots(cohorts)]
    page.write_page(out / DATA_PAGE, "The sites' data", lead, parts, warnings)
    return out / DATA_PAGE
