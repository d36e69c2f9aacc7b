"""`voxkern bench`: check each contender's result, then time them side by side."""
