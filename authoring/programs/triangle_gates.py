def kernel(
    pairs, mask, norm_weight, norm_bias,
    a_weight, a_bias, a_gate_weight, a_gate_bias,
    b_weight, b_bias, b_gate_weight, b_gate_bias,
):  # fmt: skip
    with tiles(pairs) as t:
        normed = (t - row_mean(t)) * rsqrt(row_var(t) + 1e-5)
        z = store(normed * per_column(norm_weight) + per_column(norm_bias))
    with gemm(z, a_weight.T, a_gate_weight.T, b_weight.T, b_gate_weight.T) as (a, a_gate, b, b_gate):
        keep = per_row(mask)
        gated_a = store(keep * sigmoid(a_gate + per_column(a_gate_bias)) * (a + per_column(a_bias)))
        gated_b = store(keep * sigmoid(b_gate + per_column(b_gate_bias)) * (b + per_column(b_bias)))
    return gated_a, gated_b
