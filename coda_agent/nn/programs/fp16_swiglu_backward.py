def kernel(d_out, w_down, gate, up, gate_bias, up_bias):
    with gemm(d_out, w_down) as d:
        g, u = tile(gate), tile(up)
        s = sigmoid(g)
        swish = g * s
        dg, du = d * u * (s + swish * (1 - s)), d * swish
        d_gate, d_up, activated = store(dg), store(du), store(swish * u)
        overlap = row_sum((g - per_column(gate_bias)) * dg + (u - per_column(up_bias)) * du)
    return d_gate, d_up, activated, overlap
