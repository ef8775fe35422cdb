def kernel(x, w, bias, stream, gain, shift, eps):
    with gemm(x, w.T) as acc:
        hidden = acc + per_column(bias) + tile(stream)
        normed = (hidden - row_mean(hidden)) * rsqrt(row_var(hidden) + eps)
        out = store(normed * per_column(gain) + per_column(shift))
    return out
