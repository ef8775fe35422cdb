def kernel(x, norm_weight, weight, eps):
    with tiles(weight) as w:
        sizes = row_sum(abs(w))
    size = maximum(sum(sizes) / (weight.shape[0] * weight.shape[1]), 1e-5)
    with tiles(weight) as w:
        ternary = store(where(2 * abs(w) > size, sign(w), 0.0))
    with tiles(x) as t:
        y = t * per_column(norm_weight)
        r = rsqrt(row_mean(t * t) + eps)
        top = maximum(row_max(abs(y)) * r, 1e-5)
        h = y * (63.5 * r / top)
        q = store(ceil(h - 0.25) + floor(h + 0.25))  # 2h rounded, ties to even
    with gemm(q, ternary.T) as acc:
        out = store(acc * (per_row(top) * size / 127))
    return out
