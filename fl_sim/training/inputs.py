"""A run's images, at the size that its model takes."""

from fl_sim.basics.errors import InputError, listing
from fl_sim.basics.names import name_key
from fl_sim.data.cache import ImageCache
from fl_sim.data.image_files import Decoding, own_side
from fl_sim.data.sources import open_images
from fl_sim.models.factory import fixed_side, most_side
from fl_sim.settings.fields import Settings


def open_for_model(settings: Settings) -> tuple[ImageCache, int]:
    """The run's images, and the side of the model's input."""
    side = fixed_side(settings)
    decoding = Decoding.of(settings, side or most_side(settings), shrink_to_fit=side is None)
    images = open_images(settings.data, decoding, settings)
    return images, side or own_side(max(images.size), most_side(settings))


def require_known_classes(images: ImageCache, classes: tuple[str, ...], origin: str) -> None:
    known = set(map(name_key, classes))
    if unknown := [name for name in images.classes if name_key(name) not in known]:
        raise InputError(
            f"{origin} has the class '{unknown[0]}', which the run lacks ({listing(classes)}).\n"
            "Rename it, or add it to `classes`."
        )
