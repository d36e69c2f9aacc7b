"""What every op family shares: device facts, the backend choice, compiling and launching."""
