def kernel(scratch, lse, mean, tokens, d_log_probs, d_entropy, scale, cap, ignore):
    with tiles(scratch) as z:
        logits, slope = capped(z, scale, cap)
        token, d_picked = per_row(tokens), per_row(d_log_probs)
        p = exp(logits - per_row(lse))
        spread = where(p == 0, 0.0, p * (d_picked + per_row(d_entropy) * (logits - per_row(mean))))
        d = (where(column_index() == cast(token, int32), d_picked, 0.0) - spread) * slope
        d_logits = store(where(token == ignore, 0.0, d), into=scratch)
    return d_logits
