def kernel(attended, o_proj, residual, post_weight, pre_weight, eps):
    with gemm(attended, o_proj.T) as acc:
        h = tile(residual) + acc * rsqrt(row_mean(square(acc)) + eps) * per_column(1 + post_weight)
        hidden = store(h)
        out = store(h * rsqrt(row_mean(square(h)) + eps) * per_column(1 + pre_weight))
    return hidden, out
