"""Choosing and applying the speed-ups that a method allows."""

from typing import Any

import torch
from torch import nn

from fl_sim.models.layers import body_names, classifiers, has_random_layers, names_of
from fl_sim.models.naming import is_own
from fl_sim.models.segmentation import SegmentationViT
from fl_sim.models.speedups.class_token import can_be_split, use_class_token
from fl_sim.models.speedups.cuda_graphs import CudaGraphs
from fl_sim.models.speedups.lean_layers import use_lean_layers
from fl_sim.models.speedups.onednn import use_onednn
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import TensorSpec
from fl_sim.training.feature_cache import FeatureCache, cache_backbone, cache_tokens, weights_key
from fl_sim.training.method import Method
from fl_sim.training.model_building import code_key, is_built_in, permitted_speedups
from fl_sim.training.phases import InternalPhase


class Speedups:
    """The speed-ups of one model. With `enabled` false, it has none."""

    def __init__(self, method: Method, job: Job, device: torch.device, enabled: bool) -> None:
        allowed = permitted_speedups(method)
        self._method, self._job, self._device = method, job, device
        self._names = allowed if enabled else set()
        self._compiles = enabled and job.settings.compile
        self._feature_caches: dict[str, FeatureCache | None] = {}
        uses_graphs = "replay" in self._names and device.type == "cuda" and not self._compiles
        # A user's network may do other work for each batch, which a graph would not repeat.
        if is_own(job.settings.model) and is_built_in(type(method)):
            uses_graphs = False
        self.cuda_graphs = CudaGraphs() if uses_graphs else None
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
        """Return the phase's own cache, or else one of a leading part that it never changes."""
        if phase.feature_cache:
            return phase.feature_cache(client)
        if self.may_cache_features and phase.name not in self._feature_caches:
            cache = _fixed_backbone_cache(self._method, model, self._job, roles, phase)
            cache = cache or _frozen_blocks_cache(self._method, model, self._job, roles, phase)
            self._feature_caches[phase.name] = cache
        return self._feature_caches.get(phase.name)


def _fixed_backbone_cache(
    method: Method, model: nn.Module, job: Job, specs: dict[str, TensorSpec], phase: InternalPhase
) -> FeatureCache | None:
    """Make a cache on disk, if all the clients have the same body throughout the phase."""
    if phase.personalize or not hasattr(model, "forward_features") or len(classifiers(model)) > 1:
        return None
    body = {name for name in body_names(model) if specs[name].kind != "statistic"}
    unfrozen = {name for name in body if specs[name].role != "frozen"}
    if unfrozen:
        # They still stay fixed if they are shared, every client receives them, and none sends them.
        are_shared = all(specs[name].role == "shared" for name in unfrozen)
        if job.settings.scope == "alone" or not are_shared or phase.receives or not phase.sends:
            return None
        if any(unfrozen.intersection(phase.sends(client)) for client in job.clients):
            return None
    return cache_backbone(model, weights_key(model, body) + code_key(method, job))


def _frozen_blocks_cache(
    method: Method, vit: Any, job: Job, specs: dict[str, TensorSpec], phase: InternalPhase
) -> FeatureCache | None:
    """Make a cache of tokens on disk, if the first blocks of a ViT are frozen."""
    # A user's method may train a copy of the model, and DP-SGD pads and divides its batches.
    if not is_built_in(type(method)) or job.settings.epsilon or phase.personalize:
        return None
    if not (can_be_split(vit) or isinstance(vit, SegmentationViT)) or has_random_layers(vit):
        return None
    stem = [vit.patch_embed, vit.cls_token, vit.reg_token, vit.pos_embed, vit.norm_pre]
    for block in reversed(range(1, len(vit.blocks))):
        leading = names_of(vit, [*stem, *list(vit.blocks)[:block]])
        if all(specs[name].role == "frozen" for name in leading):
            return cache_tokens(vit, block, weights_key(vit, leading))
    return None
