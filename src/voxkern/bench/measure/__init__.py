"""Running contenders: checking them, and timing them."""
