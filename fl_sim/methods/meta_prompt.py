"""The meta prompt of A2XP."""

from dataclasses import dataclass

from torch import nn

from fl_sim.methods.prompting import Prompting
from fl_sim.models.prompts import Frame, PromptedNetwork
from fl_sim.training.phases import Outline, Phase


@dataclass(frozen=True)
class MetaPrompt(Prompting):
    """A2XP's meta prompt: one prompt, trained on other data, from which its experts can start.

    The head and the prompt are shared, the network is frozen, and nothing is private.
    """

    def build_for_run(self, network: nn.Module, run: Outline, pretrained: bool) -> nn.Module:
        return PromptedNetwork(network, Frame(run.image_size, self.width), experts=1)

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        assert isinstance(model, PromptedNetwork)
        return [
            self.plan_head_phase(model),
            self.plan_prompt_phase(model, "prompt", run.settings.rounds, lambda _: 0),
        ]
