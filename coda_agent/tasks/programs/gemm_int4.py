def kernel(x, w):
    with gemm(x, w.T) as acc:
        out = store(acc)
    return out
