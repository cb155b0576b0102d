"""Checks of how masks go with their images."""

from collections.abc import Iterator, Sequence

from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.sources.listing import MaskFile
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing


def diagnose_pairs(
    paths: list[str], traits: Sequence[ImageTraits], by_image: Sequence[tuple[MaskFile, ...]]
) -> Iterator[Diagnostic]:
    turned = [path for path, image in zip(paths, traits, strict=True) if image.is_turned]
    if turned:
        text = (
            f"{len(turned):,} images are turned or mirrored by their EXIF tags: "
            f"{listing(turned, most=3)}. A mask that was drawn on the stored pixels does not fit "
            "them. Look at them with `fl-sim data`, and if so remove the tags."
        )
        yield Diagnostic.warning("turned-images", text)
    in_pieces = [
        own for own in by_image if len({(one.structure, one.member) for one in own}) < len(own)
    ]
    if in_pieces:
        example = listing((one.file.name for one in in_pieces[0]), most=3)
        text = (
            f"joined the masks of {len(in_pieces):,} images that have several, such as {example}."
        )
        yield Diagnostic.note("joined-masks", text)
