"""Winograd's F(4x4, 3x3) over rows and columns: a quarter of the products, in fp16."""
