"""Compiles a plan and launches it."""
