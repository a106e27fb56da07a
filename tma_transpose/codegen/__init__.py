"""All that touches nvFuser: loading it, reading a fusion, scheduling and lowering."""
