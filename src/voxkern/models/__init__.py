"""`accelerate` and `explain`, and what runs a model's layers where gradients are needed."""
