def kernel(d_out, x, total, rest):
    with gemm(d_out.T, x) as acc:
        store_split(acc + tile(rest) + tile(total), total, rest)
    return total, rest
