def kernel(d_out, x, total, rest):
    with gemm(d_out.T, x) as acc:
        accumulate(acc + tile(rest), into=total)
    return total
