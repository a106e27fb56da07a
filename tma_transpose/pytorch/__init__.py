"""The PyTorch calls, and the tracing behind `fuse`. Nothing here loads nvFuser."""
