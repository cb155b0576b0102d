"""The built-in methods, and the lookup of one by the settings `method` and `method-args`."""

import torch

from fl_sim.methods.a2xp import A2XP
from fl_sim.methods.a2xp_experts import FrameExperts, PrefixExperts
from fl_sim.methods.apfl import APFL
from fl_sim.methods.closed_form import ClosedForm
from fl_sim.methods.ditto import Ditto
from fl_sim.methods.fedala import FedALA
from fl_sim.methods.fedamp import FedAMP
from fl_sim.methods.fedavg import FedAvg
from fl_sim.methods.fedavg_ft import FedAvgFineTuned
from fl_sim.methods.fedbabu import FedBABU
from fl_sim.methods.fedbn import FedBN
from fl_sim.methods.fedperfix import FedPerfix
from fl_sim.methods.fedperfix_free_prefix import FedPerfixFreePrefix
from fl_sim.methods.fedperfix_prefix_only import FedPerfixPrefixOnly
from fl_sim.methods.fedproto import FedProto
from fl_sim.methods.fedprox import FedProx
from fl_sim.methods.fedrep import FedRep
from fl_sim.methods.fedrod import FedRoD
from fl_sim.methods.fedsa_lora import FedSaLora
from fl_sim.methods.ffa_lora import FfaLora
from fl_sim.methods.linear_probe import LinearProbe
from fl_sim.methods.local import Local
from fl_sim.methods.lora import Lora
from fl_sim.methods.meta_prompt import MetaPrompt
from fl_sim.methods.partial import Partial
from fl_sim.methods.per_fedavg import PerFedAvg
from fl_sim.methods.scaffold import Scaffold
from fl_sim.methods.vanilla_attention import VanillaAttention
from fl_sim.protocol.job import Job
from fl_sim.settings.fields import Settings
from fl_sim.settings.registries import Registry
from fl_sim.training.method import Method
from fl_sim.training.model_runner import ModelRunner

METHODS: dict[str, type[Method]] = {
    "fedperfix": FedPerfix,
    "fedperfix-prefix-only": FedPerfixPrefixOnly,
    "fedperfix-free-prefix": FedPerfixFreePrefix,
    "fedavg": FedAvg,
    "fedavg-ft": FedAvgFineTuned,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "local": Local,
    "apfl": APFL,
    "ditto": Ditto,
    "per-fedavg": PerFedAvg,
    "fedbn": FedBN,
    "fedrep": FedRep,
    "fedbabu": FedBABU,
    "fedproto": FedProto,
    "fedala": FedALA,
    "fedrod": FedRoD,
    "fedamp": FedAMP,
    "vanilla-attention": VanillaAttention,
    "partial": Partial,
    "closed-form": ClosedForm,
    "lora": Lora,
    "ffa-lora": FfaLora,
    "fedsa-lora": FedSaLora,
    "a2xp": A2XP,
    "linear-probe": LinearProbe,
    "meta-prompt": MetaPrompt,
}

FORMS: dict[tuple[str, str], type[Method]] = {
    ("a2xp", "prefix"): PrefixExperts,
    ("a2xp", "frame"): FrameExperts,
}

methods = Registry("method", Method, METHODS, FORMS)


def create_runner(job: Job, device: torch.device, speedups: bool = True) -> ModelRunner:
    return ModelRunner(methods.create(job.settings, job.method_root), job, device, speedups)


def fine_tunes(settings: Settings) -> bool:
    """Say whether a built-in method trains a copy of the model on a client before scoring it."""
    method = METHODS.get(settings.method, Method)
    return method.personalize is not Method.personalize
