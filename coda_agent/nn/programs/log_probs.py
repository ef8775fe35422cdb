def kernel(x, weight, bias, tokens, scratch, scale, cap, ignore):
    with gemm(x, weight.T) as acc:
        z = cast(acc + per_column(bias), scratch.dtype)
        store(z, into=scratch)
        logits, _ = capped(z, scale, cap)
        lse = row_logsumexp(logits)
        mean = row_expectation(logits, logits)
        picked = pick(logits, tokens, ignore=ignore)
    return where(tokens == ignore, 0.0, picked - lse), where(tokens == ignore, 0.0, lse - mean), lse, mean
