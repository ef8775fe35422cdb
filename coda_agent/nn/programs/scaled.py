def capped(z, scale, cap):
    return z * scale, scale
