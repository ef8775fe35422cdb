def kernel(x, scale, w_gate, w_up, gate_bias, up_bias):
    with gemm(x, w_gate.T, w_up.T) as (gate_acc, up_acc):
        r = per_row(scale)
        g, u = gate_acc * r + per_column(gate_bias), up_acc * r + per_column(up_bias)
        gate, up, activated = store(g), store(u), store(silu(g) * u)
    return gate, up, activated
