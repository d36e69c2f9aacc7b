"""The rewrite that shares a fused graph among the ranks of a process group, in bands of rows.

            rank 0    rank 1
    row 0   owned
    row 1   owned     margin       Every row that a rank holds is right. So pointwise ops, views
    row 2   margin    owned        and caches of frames work on a band as on a whole tensor.
    row 3             owned

A 3x3 convolution of a band gives a band of the same rows, of which the margins are wrong. Their
owners send the right ones, which are written over them. The rewrite comes after all other rules,
which have seen the same graph on every rank. So their fusions survive. Only a norm's statistics
leave the convolution's epilogue, as they must not count the margins.
"""
