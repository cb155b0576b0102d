"""A run's images, at the size that its model takes."""

from fl_sim.data.cache import ImageCache
from fl_sim.data.sources.image_files import Decoding, own_side
from fl_sim.data.sources.registry import open_images
from fl_sim.models.naming import fixed_side, most_side
from fl_sim.settings.fields import Settings
from fl_sim.tasks.registry import task_for


def open_for_model(settings: Settings) -> tuple[ImageCache, int]:
    """The run's images, and the side of the model's input."""
    side = fixed_side(settings)
    decoding = Decoding.of(settings, side or most_side(settings), shrink_to_fit=side is None)
    images = open_images(settings.data, decoding, settings, task_for(settings))
    return images, side or own_side(max(images.size), most_side(settings))
