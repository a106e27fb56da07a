"""What is to be computed, as plain data: dtypes, operations, programs and views."""
