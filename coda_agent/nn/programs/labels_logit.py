def kernel(x, weight, labels, scale, cap):
    with tiles(x) as t:
        z = row_sum(t * table(weight, labels))
    logit, _ = capped(z, scale, cap)
    return logit
