def kernel(hidden, weight, bias, norm_weight, norm_bias, eps):
    with gemm(hidden, weight.T) as acc:
        h = gelu(acc + per_column(bias))
        normed = (h - row_mean(h)) * rsqrt(row_var(h) + eps)
        out = store(normed * per_column(norm_weight) + per_column(norm_bias))
    return out
