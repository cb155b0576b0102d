"""Internal: what runs a method: the workbench, the step, and its batches. No Flower."""
