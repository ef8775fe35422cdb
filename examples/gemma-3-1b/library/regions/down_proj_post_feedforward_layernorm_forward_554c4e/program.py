# author: rewriter
# timed on: NVIDIA H200
def kernel(x, w, t, v):
    with gemm(x, w.T) as acc:
        out1 = store(acc)
        mean_square = row_mean(acc * acc)
        rstd = rsqrt(mean_square + 1e-06)
        out2 = store(tile(t) + acc * rstd * (per_column(v) + 1.0))
    return mean_square, out2, out1
