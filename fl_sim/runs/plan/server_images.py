"""What must be said of the images that the server trains on."""

import numpy as np

from fl_sim.data.selections import ClientData
from fl_sim.protocol.job import Job
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key

_MOST_SHARED = 0.05  # of the target's images. Public sets have a few duplicates across domains.
_FEWEST_FOR_VALIDATION = 20


def refuse_target_images(job: Job, server: ClientData) -> None:
    digests = {split: one.cache.digests[one.indices] for split, one in server.items() if len(one)}
    if (target := digests.pop("test", None)) is None or not digests:
        return
    if (seen := np.isin(target, np.concatenate(list(digests.values())))).mean() > _MOST_SHARED:
        raise InputError(
            f"server-data holds {seen.sum()} of the {len(seen)} images of the target "
            f"'{job.settings.target}', which would then not be unseen. Give it other images."
        )


def notes_on_server_images(job: Job, server: ClientData) -> list[str]:
    if not len(server.get("train", ())):
        return []
    settings, own, notes = job.settings, server["train"], []
    if 0 < len(server["val"]) < _FEWEST_FOR_VALIDATION:
        notes.append(
            f"the server trains on {len(own)} images, and val_accuracy rests on "
            f"{len(server['val'])}. Raise `server-data` or `val-fraction` before choosing by it."
        )
    named = {name for key in ("domain", "client") for name in own.cache.columns.get(key, ())}
    hides = settings.server_fraction or set(map(name_key, named)) & set(map(name_key, job.clients))
    if not hides and settings.method_args.get("form", "paper") != "paper":
        notes.append(
            "no domain in server-data has a client's name, so no expert is hidden from the mixer. "
            "If those images come from the sources, put them in folders named as the clients are."
        )
    return notes
