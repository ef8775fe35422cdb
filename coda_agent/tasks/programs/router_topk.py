def kernel(x, w, k):
    with gemm(x, w.T) as logits:
        best, experts = row_topk(logits, k)
    with tiles(best) as t:
        weights = store(exp(t - row_max(t)) / row_sumexp(t))
    return weights, experts
