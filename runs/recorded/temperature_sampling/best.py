def kernel(hidden, lm_head, temperature, noise):
    with gemm(hidden, lm_head.T) as acc:
        t = per_row(temperature)
        token = row_argmax(where(t < 1e-5, acc, acc - t * log(tile(noise))))
    return cast(token, int32)
