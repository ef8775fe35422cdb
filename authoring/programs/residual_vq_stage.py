def kernel(frames, codebook):
    with tiles(codebook) as c:
        squares = row_sum(c * c)
    with gemm(frames, codebook.T) as acc:
        nearest = row_argmin(per_column(squares) - 2 * acc)
    with tiles(frames) as f:
        left = store(f - table(codebook, nearest))
    return nearest, left
