"""Internal: listing the images of folders, manifests, arrays and named sets."""
