def kernel(d_out, x, total, live, classes):
    with gemm(d_out.T, x, live_k=live, live_rows=classes) as acc:
        store(acc, into=total)
    return total
