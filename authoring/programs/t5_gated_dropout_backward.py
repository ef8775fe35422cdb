def kernel(x, wi_0, wi_1, wo, seed, p, gate, linear, d_out):
    with gemm(d_out, wo) as acc:
        g = tile(gate)
        u = tile(linear)
        kept = dropout(acc, p, seed)
        share = sigmoid(sqrt(8 / pi) * (g + 0.044715 * g**3))
        slope = share * (1 + g * (1 - share) * sqrt(8 / pi) * (1 + 3 * 0.044715 * g * g))
        hidden = store(dropout(g * share * u, p, seed))
        d_gate = store(kept * u * slope)
        d_linear = store(kept * g * share)
    with gemm(d_gate @ wi_0 + d_linear @ wi_1) as acc:
        d_x = store(acc)
    with gemm(d_gate.T @ x, d_linear.T @ x) as (first, second):
        d_wi_0 = store(first)
        d_wi_1 = store(second)
    with gemm(d_out.T, hidden) as acc:
        d_wo = store(acc)
    return d_x, d_wi_0, d_wi_1, d_wo
