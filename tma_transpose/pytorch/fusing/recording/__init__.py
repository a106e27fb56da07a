"""From a run of operations to a schedule of kernels, by running it on tensors that have no memory."""
