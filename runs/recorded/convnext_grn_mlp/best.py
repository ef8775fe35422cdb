def kernel(features, up_weight, up_bias, grn_weight, grn_bias, down_weight, down_bias, residual):
    B = features.shape[0]
    Y = features.shape[1]
    X = features.shape[2]
    C = features.shape[3]
    P = Y * X
    x = features.reshape(B * P, C)
    with gemm(up_weight, x.T) as acc:
        h = gelu(acc + per_row(up_bias))
        hidden = store(h)
        energy = group_sum(h * h, P)
    with tiles(energy.T) as e:
        r = sqrt(e)
        scale = store(1 + per_column(grn_weight) * r / (row_mean(r) + 1e-6), dtype=fp32)
    with tiles(hidden) as t:
        normed = store(t * per_group(scale.T, P) + per_row(grn_bias), dtype=bf16)
    with gemm(normed.T, down_weight.T) as acc:
        out = store(acc + per_column(down_bias) + tile(residual.reshape(B * P, C)))
    return out.reshape(B, Y, X, C)
