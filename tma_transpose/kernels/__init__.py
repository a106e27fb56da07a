"""Our renderers: a function for each kernel family, from a frozen kernel to CUDA source."""
