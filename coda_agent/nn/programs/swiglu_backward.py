def kernel(d_out, w_down, gate, activated, gate_bias, up_bias):
    d_both, d_gate, d_up = side_by_side(gate.flatten(0, -2))
    with gemm(d_out, w_down) as d:
        g = tile(gate)
        s = sigmoid(g)
        u_du = d * tile(activated)
        g_dg = u_du * (1 + g - g * s)
        dg, du = g_dg / g, d * (g - least_gate()) * s  # so a gate that was zero gives exactly zero
        store(dg, into=d_gate)
        store(du, into=d_up)
        overlap = row_sum(u_du + g_dg - per_column(gate_bias) * dg - per_column(up_bias) * du)
    return d_both, overlap
