"""Checks of the images that the server trains on."""

import numpy as np

from fl_sim.data.selections import ClientData
from fl_sim.protocol.job import Job
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key

_MAX_OVERLAP = 0.05  # of the target's images. Public sets have a few duplicates across domains.
_MIN_VALIDATION_IMAGES = 20


def refuse_target_images(job: Job, server: ClientData) -> None:
    """Refuse server data that includes the target's images."""
    digests = {
        split: images.cache.digests[images.indices]
        for split, images in server.items()
        if len(images)
    }
    target = digests.pop("test", None)
    if target is None or not digests:
        return
    seen = np.isin(target, np.concatenate(list(digests.values())))
    if seen.mean() > _MAX_OVERLAP:
        raise InputError(
            f"server-data holds {seen.sum()} of the {len(seen)} images of the target "
            f"'{job.settings.target}', which would then not be unseen. Give it other images."
        )


def server_data_notes(job: Job, server: ClientData) -> list[str]:
    """Note if the server has few validation images, or none from a client's domain."""
    if not len(server.get("train", ())):
        return []
    settings, train = job.settings, server["train"]
    notes = []
    if 0 < len(server["val"]) < _MIN_VALIDATION_IMAGES:
        score = task_for(settings).headline.val_key
        notes.append(
            f"the server trains on {len(train)} images, and {score} rests on "
            f"{len(server['val'])}. Raise `server-data` or `val-fraction` before choosing by it."
        )
    domains = {name for key in ("domain", "client") for name in train.cache.columns.get(key, ())}
    client_domains = set(map(name_key, domains)) & set(map(name_key, job.clients))
    hides_experts = settings.server_fraction or client_domains
    if not hides_experts and settings.method_args.get("form", "paper") != "paper":
        notes.append(
            "no domain in server-data has a client's name, so no expert is hidden from the mixer. "
            "If those images come from the sources, put them in folders named as the clients are."
        )
    return notes
