"""Winograd's convolutions in fp16, which has three more bits than bf16 to pay for what they lose.

F(4x4, 3x3), over rows and columns, makes a quarter of the products:

    input, 6x6 pixels  --transform_input-->   36 points  |  a GEMM for   --transform_output-->
    weight, 3x3 taps   --transform_weight-->  36 points  |  each point         4x4 pixels

A window is the 6x6 pixels under 4x4 outputs. Depth is not transformed: a depth tap is the same
matrix, one plane further on. For thinner layers, depth.py transforms only the depth.
"""
