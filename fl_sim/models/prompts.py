"""A2XP's prompts: learned frames around the normalized image, for a frozen network."""

from typing import Literal, Self

import torch
from torch import Tensor, nn

from fl_sim.models.layers import classifier
from fl_sim.models.speedups.class_token import pre_logits
from fl_sim.utils.errors import InputError

_PAPER_WIDTH, _PAPER_IMAGE_SIZE = 30, 224


class Frame(nn.Module):
    """A layer that paints each prompt's numbers on the border of an empty image."""

    border: Tensor

    def __init__(self, image_size: int, width: int | None) -> None:
        super().__init__()
        width = width or max(1, round(_PAPER_WIDTH * image_size / _PAPER_IMAGE_SIZE))
        if 2 * width > image_size:
            raise InputError(
                f"a frame of width {width} is wider than half of the {image_size}-pixel image. "
                f"Lower `width` to {image_size // 2} or less."
            )
        self.image_size = image_size
        is_border = torch.ones(3, image_size, image_size, dtype=torch.bool, device="cpu")
        is_border[:, width : image_size - width, width : image_size - width] = False
        self.register_buffer("border", is_border.flatten().nonzero().flatten(), persistent=False)

    def forward(self, prompts: Tensor) -> Tensor:
        canvas = prompts.new_zeros(prompts.shape[0], 3 * self.image_size**2)
        return canvas.index_copy(1, self.border, prompts).view(
            -1, 3, self.image_size, self.image_size
        )


class FrozenNetwork(nn.Module):
    """A network that sees images as `route` says: "plain", with one expert, or "mixed"."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        if not hasattr(network, "forward_head"):
            raise InputError(
                "it needs `forward_features` and `forward_head`, as timm defines them."
            )
        self.network = network
        self.route: int | Literal["plain", "mixed"] = "plain"

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # frozen networks must not drop units or update statistics

    def get_classifier(self) -> nn.Module:
        return classifier(self.network)


class PromptedNetwork(FrozenNetwork):
    """A frozen network whose experts are frames of pixels."""

    def __init__(self, network: nn.Module, frame: Frame, experts: int) -> None:
        super().__init__(network)
        self.frame = frame
        self.experts = nn.ParameterList(torch.zeros(len(frame.border)) for _ in range(experts))

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.route, int):
            images = images + self.frame(self.experts[self.route][None])
        logits: Tensor = self.get_classifier()(pre_logits(self.network, images))
        return logits
