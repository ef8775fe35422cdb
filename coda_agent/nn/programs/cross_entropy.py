def kernel(x, weight, bias, scratch, origin, labels, live, scale, cap, smoothing, even_share, z_loss):
    with gemm(x, weight.T, live_rows=live) as acc:
        # The statistics are of the logits as stored. Otherwise the softmax made from those would not sum to one.
        z = cast(acc + per_column(bias), x.dtype)
        logits, slope = capped(z, scale, cap)
        keep(z, logits, slope, labels, scratch, origin)
        top, total, picked = row_max(logits), row_sumexp(logits), pick(logits, labels, ignore=None)
        expected, mean_logit, best = row_expectation(logits, logits), row_mean(logits), row_argmax(logits)
    lse, surprise = top + log(total), top - picked + log(total)
    loss = surprise + z_loss * lse * lse
    smoothed = (1 - smoothing) * surprise + smoothing * (lse - mean_logit) + z_loss * lse * lse
    unit, pull = 1 / total, (1 + 2 * z_loss * lse) / total
    entropy, is_top = top - expected + log(total), cast(best == labels, fp32)
    return loss, smoothed, top, picked, pull, unit, expected, entropy, mean_logit, is_top
