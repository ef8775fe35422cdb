def kernel(a, w, bias, stream, p, seed):
    with gemm(a, w.T) as acc:
        out = store(tile(stream) + dropout(acc + per_column(bias), p, seed))
    return out
