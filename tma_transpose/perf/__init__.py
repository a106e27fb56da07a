"""Workloads, peers, the benchmark, the parameter sweep and `tune`."""
