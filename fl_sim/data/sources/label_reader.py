"""The part of a task that reads labels from files. By default, each image has one label."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from fl_sim.data.sources.folders import folder_entries
from fl_sim.data.sources.label_arrays import one_label_listing
from fl_sim.data.sources.labels import read_one_label
from fl_sim.data.sources.listing import Entries, Labels, Listing
from fl_sim.io.tables import Table
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic


class LabelReader:
    """The sources of images call these methods, and know nothing else of the task."""

    name: ClassVar[str]
    """The value of the setting `task`."""
    labels_may_be_empty: ClassVar[bool] = False
    """Whether an image that has none of the classes is still an example."""
    target_role: ClassVar[str] = "label"
    """The role of the manifest's column that holds the targets."""

    def list_folders(self, root: Path, settings: Settings) -> Entries:
        """List the images in a folder or a zip file, with the targets that their paths give."""
        return folder_entries(root, settings)

    def check_arrays(self, data: str) -> None:
        """Raise an InputError if a named set or an .npz file cannot hold this task's targets."""

    def read_table(self, table: Table) -> tuple[Labels, list[Diagnostic]]:
        """Read each row's labels, from a table that has only the columns of labels."""
        return read_one_label(table)

    def label_diagnostics(self, labels: Labels) -> list[Diagnostic]:
        """Advise on a table's labels, once the rows of each image have been merged."""
        return []

    def read_array(
        self, path: Path, values: np.ndarray, splits: np.ndarray, names: list[str] | None
    ) -> Listing:
        """Read an .npz file's labels, which have a row for each image. `names` are its classes."""
        return one_label_listing(path, values, splits, names)

    def listing(
        self, classes: list[str], labels: Sequence[Sequence[int]], splits: np.ndarray
    ) -> Listing:
        """Put each image's labels, given as positions in `classes`, in their stored form."""
        return Listing(classes, np.array([codes[0] for codes in labels], np.int64), splits)
