# author: outside:claude
# timed on: NVIDIA H200
def rope(x, m, v, c, s):
    y = x * rsqrt(m + 1e-06) * per_column(v + 1.0)
    a, b = halves(y, 256)
    return y * c + join(-b, a, 256) * s

def kernel(t1, v1, w1, v2, t2, t3, w2, v3, w3):
    B = t1.shape[0]
    T = t1.shape[1]
    K = t1.shape[2]
    H = w1.shape[0] // 256
    with tiles(w1.reshape(H, 256, K)) as w:
        g = per_column(v1 + 1.0)
        wq = store(w * g)
        wk = store(tile(w2) * g)
        wv = store(tile(w3) * g)
    with tiles(t1) as t:
        mean1 = row_mean(t * t)
    r = rsqrt(mean1 + 1e-06)
    with gemm(t1, wk[0].T, wv[0].T) as (ak, av):
        rr = per_row(r)
        out4 = store(ak * rr)
        out5 = store(av * rr)
    with tiles(out4) as k:
        mk = row_mean(k * k)
        out2 = store(rope(k, mk, v3, table(t2), table(t3)))
    with gemm(t1, wq.reshape(H * 256, K).T) as acc:
        out3 = store(acc * per_row(r))
    with tiles(out3) as q:
        mq = group_mean(q * q, 256)
        out1 = store(rope(q, mq, v2, table(t2), table(t3)))
    return out1.reshape(B, T, H, 256), out2, out3, out4, out5, mq.permute(0, 2, 1), mk, mean1
