"""When a network's features can be computed once, and kept on disk."""

from torch import nn

from fl_sim.models.layers import body_names, classifiers
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import TensorSpec
from fl_sim.training.data_loader import FeatureCache, cache_backbone, weights_key
from fl_sim.training.method import Method
from fl_sim.training.model_building import code_key
from fl_sim.training.phases import InternalPhase


def fixed_features(
    method: Method, model: nn.Module, job: Job, specs: dict[str, TensorSpec], phase: InternalPhase
) -> FeatureCache | None:
    """If all the clients have one and the same body throughout the phase."""
    if phase.personalize or not hasattr(model, "forward_features") or len(classifiers(model)) > 1:
        return None
    body = {name for name in body_names(model) if specs[name].kind != "statistic"}
    if unfrozen := {name for name in body if specs[name].role != "frozen"}:
        common = job.settings.scope != "alone" and all(specs[n].role == "shared" for n in unfrozen)
        if not (common and phase.sends) or phase.receives:
            return None
        if any(unfrozen.intersection(phase.sends(client)) for client in job.clients):
            return None
    return cache_backbone(model, weights_key(model, body) + code_key(method, job))
