def kernel(d_out, x, total, rest, live, classes):
    with gemm(d_out.T, x, live_k=live, live_rows=classes) as acc:
        store_split(acc + where(live > x.shape[0], tile(rest) + tile(total), 0.0), total, rest)
    return total, rest
