"""FedAMP, in which the server sends each client a mixture of the models that are like its own."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from fl_sim import Aggregator, Method, Trainer

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_BYTES_AT_ONCE = 2**28


@dataclass(frozen=True)
class FedAMP(Method):
    """FedAMP (Huang et al., 2021): a client trains its own model w, pulled toward its mixture u.

    It receives u in the shared tensors and uploads w in them, so w is no secret from the server.
    """

    alpha: _Positive = 1.0
    """The step toward the other clients' models."""
    sigma: _Positive = 0.25
    """The scale of squared distances, as a multiple of their median in the round."""
    pull: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.1
    """The paper's lambda, in the penalty lambda / (2 alpha) ||w - u||²."""

    allowed_speedups = ("layers",)
    multi_label = True
    supports_secure_aggregation = False

    def build(self, model: nn.Module) -> nn.Module:
        model.personal = deepcopy(model)
        return model

    def private(self, model: nn.Module) -> set[str]:
        return {name for name in model.state_dict() if name.startswith("personal.")}

    def weights_rule(self) -> Aggregator:
        return AttentiveMixing(self.alpha, self.sigma)

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        own = model.get_submodule("personal")
        pairs = [(w, model.get_parameter(name).detach()) for name, w in own.named_parameters()]

        def penalty() -> Tensor:
            distance = torch.stack([(w - u).square().sum() for w, u in pairs]).sum()
            return self.pull / (2 * self.alpha) * distance

        trainer.fit(own, penalty=penalty)
        self.personalize(model, trainer)  # so w is uploaded

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        model.load_state_dict(model.get_submodule("personal").state_dict(), strict=False)


@dataclass(frozen=True)
class AttentiveMixing(Aggregator):
    """The server's half of FedAMP. A client that has not yet trained gets the weighted mean."""

    alpha: float
    sigma: float

    parameters_only = True

    def for_clients(self, state: Any, shared: Any, uploads: Any) -> Iterator[tuple[str, Any]]:
        with threadpool_limits(1):  # or the last bits would follow the number of cores
            weights = self._mixing_weights(shared, uploads).astype(np.float32)
            size = max(1, _BYTES_AT_ONCE // sum(tensor.nbytes for tensor in shared.values()))
            for start in range(0, len(uploads), size):
                rows = weights[start : start + size]
                mixed = {name: np.tensordot(rows, stack, 1) for name, stack in uploads.stacks()}
                for row, client in enumerate(uploads.clients[start : start + size]):
                    yield client, {name: stack[row] for name, stack in mixed.items()}

    def _mixing_weights(self, mean: Any, uploads: Any) -> np.ndarray:
        """Compute each client's weight for each model. A row sums to 1, and none is negative."""
        products = np.zeros((len(uploads), len(uploads)))
        for name, stack in uploads.stacks():
            stack -= mean[name]  # distances stay the same, and lose less to rounding
            flat = stack.reshape(len(uploads), -1)
            products += flat @ flat.T
        distances = (products.diagonal()[:, None] + products.diagonal() - 2 * products).clip(0)
        are_others = ~np.eye(len(uploads), dtype=bool)
        median = np.median(distances[are_others]) if len(uploads) > 1 else 0
        weights = are_others * self.alpha / self.sigma
        weights *= np.exp(-distances / (self.sigma * (median or 1)))
        weights /= weights.sum(axis=1, keepdims=True).clip(1)
        return np.asarray(weights + np.diag((1 - weights.sum(axis=1)).clip(0)))
