"""From a function to runs of operations: Dynamo follows its Python, and each graph is split."""
