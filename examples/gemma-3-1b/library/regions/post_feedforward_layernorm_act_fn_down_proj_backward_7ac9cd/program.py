# author: rewriter
# timed on: NVIDIA H200
def kernel(t1, v, r1, t2, r2, w, t3, t4):
    with tiles(t1) as t:
        h2 = t * (per_column(v) + 1.0)
        r = per_row(r1)
        t2_tile = tile(t2)
        scale = row_sum(h2 * t2_tile) * -0.5 * per_row(r2) / t1.shape[1] * 2.0
        out1 = store(h2 * r + scale * t2_tile)
        total2 = column_sum(t * (t2_tile * r))
    with gemm(out1, w) as acc:
        t = tile(t3)
        h7 = t * t
        activated = sigmoid(t * (h7 * 0.07135481627260025 + 1.5957691216057308))
        activated1 = t * activated
        out2 = store(acc * activated1)
        t4_tile = tile(t4)
        biased = h7 * 0.21406444881780073 + 1.5957691216057308
        out4 = store(acc * t4_tile * (activated + activated1 * (1 - activated) * biased))
        out5 = store(activated1 * t4_tile)
    return out2, cast(total2, t1.dtype), out4, out1, out5
