def kernel(hidden, lm_head, tokens, mask, advantages, old_logps, ref_logps, temperature, epsilon, beta):
    inv = 1 / temperature
    with tiles(hidden) as h:
        chosen = row_sum(h * table(lm_head, tokens))
    with gemm(hidden, lm_head.T) as acc:
        z = acc * inv
        lse = row_logsumexp(z)
        ez = row_expectation(z, z)
    with tiles(old_logps, ref_logps) as (old, ref):
        l = tile(lse)
        m = where(tile(mask), 1.0, 0.0)
        logps = tile(chosen) * inv - l
        ratio = exp(logps - old)
        gain = per_row(advantages)
        surrogate = minimum(ratio * gain, clamp(ratio, 1 - epsilon, 1 + epsilon) * gain)
        drift = ref - logps
        per_token = beta * (exp(drift) - drift - 1) - surrogate
        total = row_sum(per_token * m)
        count = row_sum(m)
        ent = row_sum((l - tile(ez)) * m)
    return mean(total / maximum(count, 1)), sum(ent) / maximum(sum(count), 1)
