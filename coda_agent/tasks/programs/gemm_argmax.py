def kernel(a, w):
    with gemm(a, w.T) as logits:
        tokens = row_argmax(logits)
    return tokens
