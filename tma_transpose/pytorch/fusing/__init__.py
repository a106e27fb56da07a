"""How `fuse` gets from a Python function to kernels: trace, record, translate, execute."""
