def capped(z, scale, cap):
    return z, 1.0
