# author: rewriter
# timed on: NVIDIA H200
def kernel(x, w1, t, v1, v2, w2, w3):
    with gemm(x, w1.T) as acc:
        out1 = store(acc)
        mean1 = row_mean(acc * acc)
        rstd1 = rsqrt(mean1 + 1e-06)
        out2 = tile(t) + acc * rstd1 * (per_column(v1) + 1.0)
        out2_out = store(out2)
        mean2 = row_mean(out2 * out2)
        rstd2 = rsqrt(mean2 + 1e-06)
        h3 = store(out2 * rstd2 * (per_column(v2) + 1.0))
    with gemm(h3, w2.T, w3.T) as (out3, out4):
        out3_out = store(out3)
        out4_out = store(out4)
        out5 = store(gelu_tanh(out3) * out4)
    return mean1, out5, out2_out, out1, out3_out, out4_out, mean2
