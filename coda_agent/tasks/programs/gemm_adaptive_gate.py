def kernel(a, w, bias, stream, gate):
    with gemm(a, w.T) as acc:
        out = store(tile(stream) + tile(gate[:, None]) * (acc + per_column(bias)))
    return out
