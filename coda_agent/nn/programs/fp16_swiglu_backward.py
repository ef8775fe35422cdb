def kernel(d_out, w_down, gate, up):
    d_both, d_gate, d_up = side_by_side(gate.flatten(0, -2))
    with gemm(d_out, w_down) as d:
        g, u = tile(gate), tile(up)
        s = sigmoid(g)
        swish = g * s
        dg, du = d * u * (s + swish * (1 - s)), d * swish
        store(dg, into=d_gate)
        store(du, into=d_up)
        activated = store(swish * u)
        overlap = row_sum(g * dg + u * du)
    return d_both, activated, overlap
