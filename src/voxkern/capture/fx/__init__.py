"""Rewriting a graph of Dynamo's onto our ops, before autograd sees it."""
