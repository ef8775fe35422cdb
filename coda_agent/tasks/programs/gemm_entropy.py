def kernel(a, w):
    with gemm(a, w.T) as logits:
        lse = row_logsumexp(logits)
        expected = row_expectation(logits, logits)
    return lse - expected
