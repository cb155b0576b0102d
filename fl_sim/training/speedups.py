"""Choosing and applying the speed-ups that a method allows."""

import torch
from torch import nn

from fl_sim.models.speedups.class_token import use_class_token
from fl_sim.models.speedups.lean_layers import use_lean_layers
from fl_sim.models.speedups.onednn import use_onednn
from fl_sim.models.speedups.replay import Replayer
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import TensorSpec
from fl_sim.training.data_loader import FeatureCache
from fl_sim.training.feature_cache import fixed_features
from fl_sim.training.method import Method
from fl_sim.training.model_building import speedups_of
from fl_sim.training.phases import InternalPhase


class Speedups:
    """The speed-ups of one model. With `enabled` false, it has none."""

    def __init__(self, method: Method, job: Job, device: torch.device, enabled: bool) -> None:
        allowed = speedups_of(method)
        self._method, self._job, self._device = method, job, device
        self._names = allowed if enabled else set()
        self._compiles = enabled and job.settings.compile
        self._feature_caches: dict[str, FeatureCache | None] = {}
        replays = "replay" in self._names and device.type == "cuda" and not self._compiles
        self.replayer = Replayer() if replays else None
        self.may_cache_features = "features" in self._names

    def prepare(self, model: nn.Module) -> None:
        """Convert the model's layers, move it to the device, and compile it if asked."""
        if "layers" in self._names:
            use_lean_layers(model)
            use_class_token(model)
            use_onednn(model)
        model.to(self._device)
        if self._compiles:
            model.compile()

    def feature_cache(
        self, model: nn.Module, roles: dict[str, TensorSpec], client: str, phase: InternalPhase
    ) -> FeatureCache | None:
        """Give the phase's own cache, or else one of a backbone that the phase never changes."""
        if phase.feature_cache:
            return phase.feature_cache(client)
        if self.may_cache_features and phase.name not in self._feature_caches:
            cache = fixed_features(self._method, model, self._job, roles, phase)
            self._feature_caches[phase.name] = cache
        return self._feature_caches.get(phase.name)
