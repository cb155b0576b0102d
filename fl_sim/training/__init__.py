"""Internal: local training and evaluation of a method's model. Nothing here uses Flower."""
