"""A run's images, at the size that its model takes."""

from collections.abc import Sequence

from fl_sim.data.cache import ImageCache
from fl_sim.data.selections import are_numbers_for
from fl_sim.data.sources.image_files import Decoding, own_side
from fl_sim.data.sources.registry import open_images
from fl_sim.models.naming import fixed_side, most_side
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key


def open_for_model(settings: Settings) -> tuple[ImageCache, int]:
    """The run's images, and the side of the model's input."""
    side = fixed_side(settings)
    decoding = Decoding.of(settings, side or most_side(settings), shrink_to_fit=side is None)
    images = open_images(settings.data, decoding, settings)
    return images, side or own_side(max(images.size), most_side(settings))


def unknown_classes(own: Sequence[str], classes: Sequence[str], declared: bool) -> list[str]:
    """Only `classes` that a user listed can name numbers: the order of those found is chance."""
    if declared and are_numbers_for(classes, own):
        return [name for name in own if int(name) >= len(classes)]
    known = set(map(name_key, classes))
    return [name for name in own if name_key(name) not in known]


def require_known_classes(
    images: ImageCache, classes: tuple[str, ...], origin: str, settings: Settings
) -> None:
    if unknown := unknown_classes(images.classes, classes, bool(settings.classes)):
        by_number = are_numbers_for(classes, images.classes)
        raise InputError(
            f"{origin} has the class '{unknown[0]}', which the run lacks ({listing(classes)}).\n"
            + "`classes` names numbers in order from 0. " * by_number
            + "Rename it, or add it to `classes`."
        )
