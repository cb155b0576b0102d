"""Refusing a model that cannot fit in memory, before the system kills the process for it."""

from contextlib import suppress

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fl_sim.models.factory import create_network
from fl_sim.protocol.job import Job
from fl_sim.training.method import Method
from fl_sim.training.phases import Outline
from fl_sim.utils.errors import InputError
from fl_sim.utils.resource_limits import usable_memory

_COPIES = 3  # the model, its initial values, and its gradients or its upload


class _TooLargeError(BaseException):
    """The signal to stop building. It is no Exception, so that a model's code cannot catch it."""


def check_model_fits(method: Method, job: Job) -> None:
    """Build the model on the meta device, and raise an InputError once it has grown too large."""
    settings, memory = job.settings, usable_memory()
    sizes: dict[str, int] = {}  # bytes, by the setting that causes them

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        is_head = len(job.classes) > 1000 and parameter.shape[:1] == (len(job.classes),)
        if is_head:
            setting = "`classes`"
        elif name == "pos_embed":
            setting = "`image-size`"
        else:
            setting = stage
        sizes[setting] = sizes.get(setting, 0) + parameter.nbytes
        if _COPIES * sum(sizes.values()) > memory:
            raise _TooLargeError

    stage = "`model-args`" if settings.model_args else "`model`"
    try:
        # Any other mistake is met again, and named, when the model is really built.
        with (
            suppress(Exception),
            register_module_parameter_registration_hook(count),
            torch.random.fork_rng(devices=[]),
            torch.device("meta"),
        ):
            network = create_network(
                settings.model, settings.model_args, len(job.classes), job.image_size
            )
            stage = "`method-args`"
            method.build_for_run(network, Outline.of(job), pretrained=False)
    except _TooLargeError:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"{settings.method} on {settings.model} is too large for this machine's "
            f"{memory / 1e9:.0f} GB of memory: its weights take over "
            f"{sum(sizes.values()) / 1e9:,.1f} GB, and training holds them {_COPIES} times.\n"
            f"Most of that comes from {largest}: choose a smaller value."
        ) from None
