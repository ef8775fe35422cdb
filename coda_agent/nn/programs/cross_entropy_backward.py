def kernel(scratch, lse, labels, d_losses, scale, cap, z_loss, ignore):
    with tiles(scratch) as z:
        logits, slope = capped(z, scale, cap)
        label, total = per_row(labels), per_row(lse)
        share = where(label == ignore, 0.0, per_row(d_losses))
        softmax = exp(logits - total) * (share * (1 + 2 * z_loss * total))
        d_logits = store((softmax - where(column_index() == cast(label, int32), share, 0.0)) * slope, into=scratch)
    return d_logits
