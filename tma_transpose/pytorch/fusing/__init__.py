"""How `fuse` gets from a Python function to kernels: capture, record, differentiate, run."""
