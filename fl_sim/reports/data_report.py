"""The output of `fl-sim data`: the split, its warnings, and a contact sheet."""

from pathlib import Path

import numpy as np
from PIL import Image

from fl_sim.data.checks.splits import find_missing_classes
from fl_sim.data.selections import count
from fl_sim.protocol.shared_folder import DATA_PAGE
from fl_sim.reports import page
from fl_sim.reports.table_formats import Table
from fl_sim.runs.execute.progress import describe_patients
from fl_sim.runs.plan.splitting import Split
from fl_sim.utils.errors import listing
from fl_sim.utils.terminal import aligned, printable

_MAX_DUPLICATES_PRINTED = 20
_MAX_CLASSES_SHOWN = 200
_SAMPLES_PER_CLASS = 8
_SAMPLE_SIZE = 56


def as_json(split: Split) -> dict[str, object]:
    clients = {
        name: count(data).model_dump(exclude={"class_counts", "n_patients"})
        for name, data in split.clients.items()
    }
    patients = {} if split.patients is None else {"patients": split.patients}
    return {"classes": list(split.classes), "clients": clients, **patients}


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
    return f"{total:,} images on {len(split.clients):,} clients, in {classes}"


def as_text(split: Split) -> str:
    table = _clients_table(split)
    duplicates = split.duplicates.lines()
    lines = [
        _overview(split),
        aligned([table.header, *table.rows]),
        describe_patients(split.patients),
    ]
    lines += [f"duplicates: {copies}" for copies in duplicates[:_MAX_DUPLICATES_PRINTED]]
    if len(duplicates) > _MAX_DUPLICATES_PRINTED:
        lines.append(
            f"{DATA_PAGE} lists {len(duplicates) - _MAX_DUPLICATES_PRINTED} more duplicates."
        )
    return printable("\n".join(lines))


def _contact_sheet(split: Split) -> page.Gallery:
    """Show a few training images of each class."""
    trained = [data["train"] for data in split.clients.values()]
    indices, labels = np.hstack([images.of_each_class(split.classes) for images in trained])
    pictures = []
    for label in np.unique(labels)[:_MAX_CLASSES_SHOWN]:
        chosen = np.random.default_rng(0).permutation(indices[labels == label])[:_SAMPLES_PER_CLASS]
        strip = np.concatenate(list(trained[0].cache.pixels[chosen]), axis=1)
        picture = Image.fromarray(strip if strip.shape[2] == 3 else strip[..., 0])
        picture = picture.resize((len(chosen) * _SAMPLE_SIZE, _SAMPLE_SIZE), Image.Resampling.BOX)
        pictures.append((split.classes[label], page.picture_url(picture)))
    return page.Gallery(
        "Contact sheet",
        pictures,
        "Training images, as decoded. This page holds images: keep it on site.",
    )


def write_page(split: Split) -> Path:
    """Write the page about the data, and return its path."""
    from fl_sim.reports import plots  # imported late, since --json draws nothing

    split_sizes = {name: count(data, split.classes) for name, data in split.clients.items()}
    parts: list[page.Part] = [
        page.Plot(
            "The split",
            plots.split(split_sizes, split.classes),
            "Images of each class on each client; white is none.",
        ),
        _clients_table(split),
        Table(
            "Duplicates",
            ["Copies of one image"],
            [[copies] for copies in split.duplicates.lines()],
        ),
        _contact_sheet(split),
    ]
    path = Path(split.settings.out) / DATA_PAGE
    page.write_page(
        path,
        "The data",
        [
            _overview(split),
            describe_patients(split.patients),
            *(f"Note: {note}" for note in split.warnings + split.notes),
        ],
        parts,
    )
    return path
