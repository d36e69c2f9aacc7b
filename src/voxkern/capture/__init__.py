"""How a model's code becomes a graph, and how `accelerate` gets between a model and its caller."""
