def kernel(x, w, gain, stream, eps):
    with gemm(x, w.T) as acc:
        out = store(tile(stream) + acc * rsqrt(row_mean(acc * acc) + eps) * per_column(gain))
    return out
