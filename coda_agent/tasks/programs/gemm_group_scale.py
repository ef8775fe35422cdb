def kernel(a, w, eps):
    with gemm(a, w.T) as z:
        scale = group_max(abs(z), 128) + eps
        scaled = store(z * (1 / scale))
        scales = store(scale, dtype=fp32)
    return scaled, scales
