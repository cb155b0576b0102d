"""Two of timm's layers, with the same results from less work."""

from timm.layers import Attention, PatchEmbed
from timm.models import VisionTransformer
from torch import Tensor, nn

from fl_sim.models.layers import HAS_DP_HOOKS
from fl_sim.models.prefix import LeanAttention, is_plain
from fl_sim.models.speedups.onednn import linear


class LeanPatchEmbed(PatchEmbed):
    """A patch embedding by one matrix product, which suffices since patches do not overlap."""

    def forward(self, x: Tensor) -> Tensor:
        if hasattr(self.proj, HAS_DP_HOOKS):
            plain: Tensor = PatchEmbed.forward(self, x)
            return plain
        height, width = self.patch_size
        patches = x.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5)
        rows = patches.flatten(3).flatten(1, 2)
        tokens: Tensor = self.norm(linear(rows, self.proj.weight.flatten(1), self.proj.bias))
        return tokens


def use_lean_layers(model: nn.Module) -> None:
    """Convert the layers of plain ViTs only. Other networks may pass them masks or odd sizes."""
    vits = [module for module in model.modules() if type(module) is VisionTransformer]
    for module in nn.ModuleList(vits).modules():
        if type(module) is Attention and is_plain(module):
            module.__class__ = LeanAttention
        elif type(module) is PatchEmbed and module.flatten and not module.dynamic_img_pad:
            module.__class__ = LeanPatchEmbed
