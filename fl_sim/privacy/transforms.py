"""Paired transforms: one half acts on each upload at its client, and the other on their mean."""

from collections.abc import Callable

from fl_sim.basics.tensor_files import Tensors
from fl_sim.protocol.plan import Job, Turn


class Transform:
    def on_upload(self, upload: Tensors, received: Tensors, client: str, turn: Turn) -> Tensors:
        return upload

    def on_sum(self, mean: Tensors, shared: Tensors, clients: list[str], turn: Turn) -> Tensors:
        return mean


TRANSFORMS: list[Callable[[Job], Transform | None]] = []
"""Each makes its transform if a job asks for it. A site's job holds that site's own settings."""


def transform_upload(
    job: Job, upload: Tensors, received: Tensors, client: str, turn: Turn
) -> Tensors:
    for transform in _chosen(job):
        upload = transform.on_upload(upload, received, client, turn)
    return upload


def transform_sum(
    job: Job, mean: Tensors, shared: Tensors, clients: list[str], turn: Turn
) -> Tensors:
    for transform in reversed(_chosen(job)):
        mean = transform.on_sum(mean, shared, clients, turn)
    return mean


def _chosen(job: Job) -> list[Transform]:
    return [transform for make in TRANSFORMS if (transform := make(job))]
