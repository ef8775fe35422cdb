def kernel(hidden, lm_head, labels, ref_chosen, ref_rejected, beta):
    with gemm(hidden, lm_head.T) as logits:
        lse = row_logsumexp(logits)
        picked = pick(logits, labels)
    logps = row_sum(where(labels != -100, picked - lse, 0))
    count = ref_chosen.shape[0]
    chosen = beta * (logps[:count] - ref_chosen)
    rejected = beta * (logps[count:] - ref_rejected)
    return mean(softplus(rejected - chosen)), chosen, rejected
