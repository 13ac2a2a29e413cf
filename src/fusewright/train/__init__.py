"""Training: the recipe of `fusewright train`, and the measured step that the demo and the benchmarks share."""
