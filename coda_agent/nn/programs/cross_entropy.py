def kernel(x, weight, bias, labels, scratch, scale, cap, z_loss, ignore):
    with gemm(x, weight.T) as acc:
        # The statistics are of the logits as stored. Otherwise the softmax made from those would not sum to one.
        z = cast(acc + per_column(bias), scratch.dtype)
        store(z, into=scratch)
        logits, _ = capped(z, scale, cap)
        lse = row_logsumexp(logits)
        picked = pick(logits, labels, ignore=ignore)
    return where(labels == ignore, 0.0, lse - picked + z_loss * lse * lse), lse
