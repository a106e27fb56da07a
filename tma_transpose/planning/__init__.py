"""Plain data about a transpose and its kernel. Nothing here imports torch or nvFuser."""
