def kernel(x, weight, bias, scratch, origin, labels, live, scale, cap, smoothing, even_share, z_loss):
    with gemm(x, weight.T, live_rows=live) as acc:
        # The statistics are of the logits as stored. Otherwise the softmax made from those would not sum to one.
        z = cast(acc + per_column(bias), x.dtype)
        logits, slope = capped(z, scale, cap)
        keep(z, logits, slope, labels, scratch, origin)
        top, total, picked = row_max(logits), row_sumexp(logits), pick(logits, labels, ignore=None)
        entropy, mean_logit, best = row_entropy(logits), row_mean(logits), row_argmax(logits)
    lse, surprise = top + log(total), top - picked + log(total)
    loss = surprise + z_loss * lse * lse
    smoothed = (1 - smoothing) * surprise + smoothing * (lse - mean_logit) + z_loss * lse * lse
    # `unit` and `pull` turn `exp(logits - top)` into the softmax and into the loss's gradient.
    # Under the softmax, the logits' mean is `top - depth`.
    unit, pull = 1 / total, (1 + 2 * z_loss * lse) / total
    depth, is_top = entropy - log(total), cast(best == labels, fp32)
    return loss, smoothed, top, picked, pull, unit, depth, entropy, mean_logit, is_top
