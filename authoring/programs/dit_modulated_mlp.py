def kernel(attended, proj_weight, proj_bias, x, modulation, fc1_weight, fc1_bias):
    width = x.shape[2]
    gate = modulation[:, None, 2 * width : 3 * width]
    shift = modulation[:, None, 3 * width : 4 * width]
    scale = modulation[:, None, 4 * width : 5 * width]
    with gemm(attended, proj_weight.T) as acc:
        h = tile(x) + tile(gate) * (acc + per_column(proj_bias))
        stream = store(h)
        normed = (h - row_mean(h)) * rsqrt(row_var(h) + 1e-6)
        modulated = store(normed * (1 + tile(scale)) + tile(shift))
    with gemm(modulated, fc1_weight.T) as acc:
        activated = store(gelu_tanh(acc + per_column(fc1_bias)))
    return stream, activated
