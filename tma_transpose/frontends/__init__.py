"""What people call: the option flag, the torch functions, `fuse`, `explain` and the command."""
