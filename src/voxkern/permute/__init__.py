"""Copies that change a tensor's layout."""
