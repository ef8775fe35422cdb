def kernel(overlap, d_gate, d_up, gate_bias, up_bias):
    with tiles(d_gate, d_up) as (dg, du):
        biases = row_sum(dg * per_column(gate_bias) + du * per_column(up_bias))
    return overlap - biases
