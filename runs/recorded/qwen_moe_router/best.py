def take(z, col):
    m = row_max(z)
    i = row_min(where(z == m, col, 127))
    return m, i, where(col == i, -1.0, z)

def lay(c, a0, a1, a2, a3, a4, a5, a6, a7):
    return where(c == 0, a0, where(c == 1, a1, where(c == 2, a2, where(c == 3, a3, where(c == 4, a4, where(c == 5, a5, where(c == 6, a6, a7)))))))

def kernel(hidden, weight, top_k):
    assert top_k == 8
    assert weight.shape[0] == 128
    with gemm(hidden, weight.T) as acc:
        e = exp(acc - row_max(acc))
        share = column_mean(e * (1 / row_sum(e)))
        col = column_index()
        m0, i0, z1 = take(e, col)
        m1, i1, z2 = take(z1, col)
        m2, i2, z3 = take(z2, col)
        m3, i3, z4 = take(z3, col)
        m4, i4, z5 = take(z4, col)
        m5, i5, z6 = take(z5, col)
        m6, i6, z7 = take(z6, col)
        m7, i7, z8 = take(z7, col)
        load = column_mean(where(z8 < 0, 1.0, 0.0))
        c = column_index(like=group_max(acc, 16))
        r = 1 / (m0 + m1 + m2 + m3 + m4 + m5 + m6 + m7)
        top = store(lay(c, m0, m1, m2, m3, m4, m5, m6, m7) * r, dtype=hidden.dtype)
        chosen = store(lay(c, i0, i1, i2, i3, i4, i5, i6, i7), dtype=int64)
    return top, chosen, weight.shape[0] * sum(load * share)
