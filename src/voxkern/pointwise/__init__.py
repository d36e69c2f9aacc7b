"""One generated pass over memory for a chain of pointwise ops and sums over an axis."""
