"""Convolutions. A call flows from ops through arguments, problem and plan to the launches."""
