"""What is measured: calls and whole models, described without data."""
