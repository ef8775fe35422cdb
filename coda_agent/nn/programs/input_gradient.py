def kernel(d_out, weight, d_x, live):
    with gemm(d_out, weight, live_rows=live) as acc:
        store(acc, into=d_x)
    return d_x
