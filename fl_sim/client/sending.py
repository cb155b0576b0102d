"""What a client does to its upload before sending it. server/receiving.py undoes that."""

from collections.abc import Callable

from fl_sim.client.storage import Storage
from fl_sim.io.tensors import Tensors
from fl_sim.privacy.secure_aggregation import encode_upload, round_context
from fl_sim.protocol.checks import check_finite
from fl_sim.protocol.messages import Instruction
from fl_sim.training.phases import InternalPhase

UploadTransform = Callable[[Tensors], Tensors]


def upload_transform(
    instruction: Instruction, client: str, phase: InternalPhase, storage: Storage, received: Tensors
) -> UploadTransform:
    """Prepare the transform before training, so that a bad key costs no privacy budget."""
    if storage.job.settings.uses_secagg:
        return _secure_aggregation(instruction, client, phase, storage, received)
    return lambda upload: upload


def _secure_aggregation(
    instruction: Instruction, client: str, phase: InternalPhase, storage: Storage, received: Tensors
) -> UploadTransform:
    secrets = storage.pair_secrets(client)
    may_fail = not storage.is_limited

    def transform(upload: Tensors) -> Tensors:
        assert instruction.round_info is not None
        if may_fail:
            check_finite(upload)  # the server cannot check a single upload
        images = storage.data(client)["train"]
        size = images.stated.n_train if images.stated else len(images)
        weight = size if phase.trains else 1
        context = round_context(instruction.job, instruction.round_info, received)
        return encode_upload(upload, received, weight, client, secrets, context, may_fail)

    return transform
