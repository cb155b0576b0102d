"""A plain ViT with a convolutional decoder as its head, which gives a logit for each pixel."""

import math
from typing import Any, NamedTuple

import torch
from timm.layers import PatchDropout
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.models.layers import CLASSIFIER_NAME
from fl_sim.utils.errors import InputError

_BLOCKS_READ = 4
_WIDTH = 64
_DETAIL_WIDTH = 16
_CHANNELS_PER_GROUP = 8


class Features(NamedTuple):
    """What the decoder reads."""

    tokens: Tensor
    """The normalized patch tokens of four blocks, shaped (images, patches, 4 x width)."""
    images: Tensor


class Decoder(nn.Module):
    """It enlarges the tokens, and joins them with one convolution of the image for fine detail."""

    def __init__(self, token_width: int, classes: int) -> None:
        super().__init__()
        self.project = nn.Linear(_BLOCKS_READ * token_width, _WIDTH)
        self.coarse = nn.Sequential(_convolution(_WIDTH, _WIDTH), _convolution(_WIDTH, _WIDTH))
        self.doubled = _convolution(_WIDTH, _WIDTH)
        self.narrow = nn.Conv2d(_WIDTH, _DETAIL_WIDTH, 1)
        self.detail = _convolution(3, _DETAIL_WIDTH, size=4, stride=2)
        self.fine = _convolution(_DETAIL_WIDTH, _DETAIL_WIDTH)
        self.classify = nn.Conv2d(_DETAIL_WIDTH, classes, 1)

    def forward(self, features: Features) -> Tensor:
        tokens, images = features
        side = math.isqrt(tokens.shape[1])
        x = self.project(tokens).mT.unflatten(2, (side, side))
        x = self.doubled(resized(self.coarse(x), (2 * side, 2 * side)))
        detail = self.detail(images)
        x = self.fine(resized(self.narrow(x), detail.shape[2:]) + detail)
        return resized(self.classify(x), images.shape[2:])


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    # GroupNorm keeps the images of a batch apart, as DP-SGD needs.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=1),
        nn.GroupNorm(outputs // _CHANNELS_PER_GROUP, outputs),
        nn.GELU(),
    )


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize maps bilinearly, with the same pixel centres as Pillow's."""
    if maps.shape[2:] == size:
        return maps
    return functional.interpolate(maps, tuple(size), mode="bilinear")


def label_map(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize one image's logits, and only then choose each pixel's class."""
    # It takes one class at a time, since an image may be huge.
    maps = (resized(one[None, None].float(), size)[0, 0] for one in logits)
    best = next(maps)
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for label, scores in enumerate(maps, 1):
        labels.masked_fill_(scores > best, label)
        best = best.maximum(scores)
    return labels


class SegmentationViT(VisionTransformer):
    """A timm ViT, converted in place. Its tensors keep their names, and `head` is the decoder."""

    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        return self.forward_head(self.forward_features(x))  # type: ignore[no-any-return]

    def forward_features(self, x: Tensor, *_: Any, **__: Any) -> Any:
        return self.features_from(x, self.tokens_before(x, block=0), block=0)

    def forward_head(self, x: Any, pre_logits: bool = False) -> Any:
        return x if pre_logits else self.head(x)

    @property
    def blocks_read(self) -> list[int]:
        """The blocks whose outputs the decoder reads, counted from 1. They are evenly spaced."""
        quarters = range(1, _BLOCKS_READ + 1)
        return [math.ceil(len(self.blocks) * quarter / _BLOCKS_READ) for quarter in quarters]

    def kept_before(self, block: int) -> list[int]:
        """List the blocks whose outputs are still needed once so many have run. 0 is the stem."""
        return sorted({block, *(read for read in self.blocks_read if read < block)})

    def tokens_before(self, images: Tensor, block: int) -> Tensor:
        """Run so many blocks, and stack the outputs of `kept_before` along the second axis."""
        outputs = [self.norm_pre(self.patch_drop(self._pos_embed(self.patch_embed(images))))]
        for layer in list(self.blocks)[:block]:
            outputs.append(layer(outputs[-1]))
        return torch.stack([outputs[number] for number in self.kept_before(block)], dim=1)

    def features_from(self, images: Tensor, kept: Tensor, block: int) -> Features:
        """Go on from the result of `tokens_before`."""
        outputs = dict(zip(self.kept_before(block), kept.unbind(dim=1), strict=True))
        for number, layer in enumerate(list(self.blocks)[block:], block + 1):
            outputs[number] = layer(outputs[number - 1])
        read = [self.norm(outputs[number]) for number in self.blocks_read]
        return Features(torch.cat(read, dim=2)[:, self.num_prefix_tokens :], images)

    def summary(self, images: Tensor) -> Tensor:
        """Describe each whole image by the mean of the last block's tokens."""
        mean: Tensor = self.forward_features(images).tokens[..., -self.embed_dim :].mean(dim=1)
        return mean


def with_decoder(network: Any, classes: int) -> nn.Module:
    """Replace a plain ViT's classifier by a decoder, in place."""
    if type(network) is not VisionTransformer or isinstance(network.patch_drop, PatchDropout):
        raise InputError(
            "the decoder reads the tokens of a plain ViT, such as facebook/dinov2-small. Another "
            "network must be one of your own, which returns a map of logits."
        )
    vit: Any = network
    vit.__class__ = SegmentationViT
    vit.head = Decoder(vit.embed_dim, classes)
    vit.fc_norm = nn.Identity()  # these two pool the tokens, which no decoder does
    vit.attn_pool = None
    if isinstance(vit.norm, nn.Identity):
        vit.norm = nn.LayerNorm(vit.embed_dim)
    segmenter: nn.Module = vit
    return segmenter


def name_head(network: nn.Module, classes: int) -> nn.Module:
    """Take the last convolution with a channel for each class as the head of a user's network."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.out_channels == classes:
            setattr(network, CLASSIFIER_NAME, name)
    return network
