"""A run's images, at the size that its model takes."""

from fl_sim.data.cache import ImageCache
from fl_sim.data.sources.image_files import Decoding, native_image_size
from fl_sim.data.sources.registry import open_images
from fl_sim.models.naming import fixed_image_size, max_image_size
from fl_sim.settings.fields import Settings
from fl_sim.tasks.registry import task_for


def open_for_model(settings: Settings) -> tuple[ImageCache, int]:
    """Open the run's images, and return them with the image size that the model takes."""
    fixed_size = fixed_image_size(settings)
    max_size = max_image_size(settings)
    decoding = Decoding.of(settings, fixed_size or max_size, shrink_to_fit=fixed_size is None)
    images = open_images(settings.data, decoding, settings, task_for(settings))
    return images, fixed_size or native_image_size(max(images.size), max_size)
