def kernel(d_out, x, total, rest):
    with gemm(d_out.T, x) as acc:
        store_split(acc, total, rest)
    return total, rest
