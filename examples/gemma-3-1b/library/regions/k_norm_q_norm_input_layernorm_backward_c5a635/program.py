# author: outside:claude
# timed on: NVIDIA H200
def back(dy, z, c2, c3, v, r, c):
    a, b = halves(dy * c2, 256)
    h = join(b, -a, 256) + dy * c3
    g = per_column(v + 1.0)
    s = column_sum(h * z * r)
    hg = h * g
    tot = row_sum(hg * z)
    o = store(hg * r + z * (tot * c))
    return o, s

def kernel(t1, t2, t3, v1, r1, t4, r2, t5, v2, t6, t7, t8, t9, x, w1, w2, w3, v3, r3, t10, r4):
    B = t1.shape[0]
    T = t1.shape[1]
    N = t5.shape[2]
    P = t9.shape[2]
    with tiles(t5, t7) as (dq, q):
        oq, sq = back(dq, q, tile(t2[:, None]), tile(t3[:, None]), v2, per_row(t6.permute(0, 2, 1)), per_row(t8.permute(0, 2, 1)) * (-1.0 / 256))
    with tiles(t1, t4) as (dk, k):
        ok, sk = back(dk, k, table(t2), table(t3), v1, per_row(r1), per_row(r2) * (-1.0 / 256))
    with gemm(x @ w1 + ok @ w2 + oq.reshape(B, T, N * 256) @ w3) as acc:
        a = tile(t10)
        g3 = per_column(v3 + 1.0)
        rr = per_row(r3)
        ar = a * rr
        out5 = store(ar * g3)
        s6 = column_sum(acc * ar)
        h = acc * g3
        total = row_sum(h * a)
        c = total * per_row(r4 * (-1.0 / P))
        out4 = store(h * rr + tile(t10) * c + tile(t9))
    return ok, oq, cast(sk, bf16), cast(sq, bf16), out4, out5, cast(s6, bf16)
