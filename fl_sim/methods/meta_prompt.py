from dataclasses import dataclass

from torch import nn

from fl_sim.methods.prompting import Prompting
from fl_sim.models.prompts import Frame, PromptedNetwork
from fl_sim.protocol.plan import Job
from fl_sim.training.phases import Phase


@dataclass(frozen=True)
class MetaPrompt(Prompting):
    """One averaged prompt, trained on other data, from which A2XP's experts can start."""

    def _assemble(self, network: nn.Module, job: Job, pretrained: bool) -> nn.Module:
        return PromptedNetwork(network, Frame(job.image_size, self.width), experts=1)

    def _phases(self, model: nn.Module, job: Job) -> list[Phase]:
        assert isinstance(model, PromptedNetwork)
        return [
            self._head_phase(model),
            self._prompt_phase(model, "prompt", job.settings.rounds, lambda _: 0),
        ]
