def capped(z, scale, cap):
    # The logits, and their derivative.
    t = tanh(z * (scale / cap))
    return cap * t, scale - scale * t * t
