# author: outside:claude
# timed on: NVIDIA H200
def kernel(x1, w1, x2, w2, t1, r1, t2, v1, r2, t3, r3, v2, r4):
    N = w1.shape[1]
    with gemm(x1 @ w1 + x2 @ w2) as acc:
        a = tile(t1)
        g = per_column(v1 + 1.0)
        r = per_row(r1)
        p = acc * a
        s1 = column_sum(p * r)
        total2 = row_sum(p * g)
        gr = g * r
        out4 = store(a * gr)
        u = store(acc * gr + tile(t2))
    c = total2 * r2 * (-1.0 / N)
    with tiles(u, t1, t3) as (uu, b, d):
        h9 = uu + b * per_row(c)
        out2 = store(h9)
        q = h9 * d
        rr = per_row(r3)
        g2 = per_column(v2 + 1.0)
        s3 = column_sum(q * rr)
        total4 = row_sum(q * g2)
        out5 = store(h9 * g2 * rr + d * (total4 * per_row(r4 * (-1.0 / N))))
    return cast(s1, bf16), cast(s3, bf16), out4, out2, out5
