# author: rewriter
# timed on: NVIDIA H200
def kernel(
    t1, t2, t3, v1, t4, t5, t6, t7, t8, t9, w1, t10, t11, v2, r1, t12, r2, w2, w3, v3, r3, t13, r4
):
    T = t1.shape[1]
    with tiles(t1) as t:
        scaled = -(tile(t1[..., :128]) * tile(t2[:, :128].reshape(1, T, 1, 128)))
        h3_scaled = tile(t1[..., 128:]) * tile(t2[:, 128:].reshape(1, T, 1, 128))
        h5 = join(h3_scaled, scaled, 256) + t * tile(t3.reshape(1, T, 1, 256))
        h7 = h5 * (per_column(v1) + 1.0)
        t4_tile = per_row(t4.mT)
        t5_tile = tile(t5)
        scale = group_sum(h7 * t5_tile, 256) * -0.5 * per_row(t6.mT) / 256 * 2.0
        h12 = store(h7 * t4_tile + spread(scale) * t5_tile)
        total4 = column_sum(h5 * (t5_tile * t4_tile))
    with tiles(t8) as t:
        h14 = store(t + tile(t9))
        scaled = -((tile(t10[..., :128]) + tile(t11[..., :128])) * table(t2[:, :128]))
        part4 = (tile(t10[..., 128:]) + tile(t11[..., 128:])) * table(t2[:, 128:])
        h20 = join(part4, scaled, 256) + (tile(t10) + tile(t11)) * table(t3)
        h22 = h20 * (per_column(v2) + 1.0)
        r = per_row(r1)
        t12_tile = tile(t12)
        scale = group_sum(h22 * t12_tile, 256) * -0.5 * per_row(r2) / 256 * 2.0
        h28 = store(h22 * r + spread(scale) * t12_tile)
        total6 = column_sum(h20 * (t12_tile * r))
    with gemm(h14 @ w1 + h28 @ w2 + h12.flatten(2, 3) @ w3) as acc:
        h32 = per_column(v3) + 1.0
        h33 = acc * h32
        r = per_row(r3)
        t = tile(t13)
        scale = row_sum(h33 * t) * -0.5 * per_row(r4) / t7.shape[2] * 2.0
        out2 = store(tile(t7) + (h33 * r + scale * t))
        h39 = t * r
        out4 = store(h39 * h32)
        total5 = column_sum(acc * h39)
    return (
        h12,
        out2,
        cast(total4, t1.dtype),
        h14,
        out4,
        cast(total5, t1.dtype),
        cast(total6, t2.dtype),
        h28,
    )
