# The parts of the losses' programs. The caller binds `capped`, `keep`, `keep_pair`, `entropys_part` and `kl_gradient`
# to one of the functions below. `statistics` has a column for each result of the forward program, in its order.


def no_cap(z, scale, cap):
    # The logits, and their derivative.
    return z, 1.0


def scaled(z, scale, cap):
    return z * scale, scale


def soft_cap(z, scale, cap):
    t = tanh(z * (scale / cap))
    return cap * t, scale - scale * t * t


def stored(z, logits, slope, labels, scratch, origin):
    store(z, into=scratch)


def stored_exponentials(z, logits, slope, labels, scratch, origin):
    # But for the label's, these are the logits' gradients, up to a factor for each row.
    store(where(is_label(labels), 0.0, exp(logits - per_row(origin)) * slope), into=scratch)


def not_stored(z, logits, slope, labels, scratch, origin):
    pass


def is_label(labels):
    return column_index() == cast(per_row(labels), int32)


def token_gradient(z, labels, statistics, upstream, scale, cap, smoothing, even_share):
    (logits, slope), share = capped(z, scale, cap), per_row(upstream[:, 0])
    # Computed again, the label's logit may round the other way. That would swamp a confident row's small gradient.
    own = through_softmax(per_row(statistics[:, 2]), statistics, upstream) - share * (1 - smoothing)
    return (where(is_label(labels), own, through_softmax(logits, statistics, upstream)) - share * even_share) * slope


def through_softmax(logits, statistics, upstream):
    factor = per_row(upstream[:, 0]) * per_row(statistics[:, 3]) - entropys_part(logits, statistics, upstream)
    return exp(logits - per_row(statistics[:, 1])) * factor


def no_entropy(logits, statistics, upstream):
    return 0.0


def with_entropy(logits, statistics, upstream):
    # So far below the mean the probability is 0, which an infinite distance would turn into NaN.
    distance = maximum(logits - per_row(statistics[:, 1]) + per_row(statistics[:, 5]), -200.0)
    return distance * (per_row(upstream[:, 1]) * per_row(statistics[:, 4]))


def apart(a, b):
    # Equal values are exactly 0 apart, even if they are infinite, or a multiplication is fused into the subtraction.
    return where(a == b, 0.0, a - b)


def stored_pair(student, teacher, larger, difference):
    # Rounded on its own, each logit would get an error that drowns a small difference.
    top, gap = cast(maximum(student, teacher), larger.dtype), cast(apart(student, teacher), larger.dtype)
    store(top, into=larger)
    store(gap, into=difference)
    return unpacked(top, gap)


def unpacked(top, gap):
    return top + minimum(gap, 0.0), top - maximum(gap, 0.0)


def pair_not_stored(student, teacher, larger, difference):
    return student, teacher


def students_gradient(student, teacher, statistics, upstream, scale, cap):
    # The difference of the two softmaxes, as the larger one times a factor that has no cancellation.
    (q, slope), (p, _) = capped(student, scale, cap), capped(teacher, scale, cap)
    log_ratio, share = apart(q, p) - per_row(statistics[:, 3]), per_row(upstream[:, 0])
    larger = exp(maximum(q - per_row(statistics[:, 1]), p - per_row(statistics[:, 2])))
    return larger * expm1(-abs(log_ratio)) * where(log_ratio > 0, -share, share) * slope


def teachers_gradient(student, teacher, statistics, upstream, scale, cap):
    (q, _), (p, slope) = capped(student, scale, cap), capped(teacher, scale, cap)
    excess = per_row(statistics[:, 3]) - apart(q, p) - per_row(statistics[:, 0])
    softmax = exp(p - per_row(statistics[:, 2]))
    return where(softmax == 0, 0.0, softmax * excess) * per_row(upstream[:, 0]) * slope
