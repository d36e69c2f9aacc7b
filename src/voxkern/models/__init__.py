"""Whole models: `accelerate`, `restore` and `explain`."""
