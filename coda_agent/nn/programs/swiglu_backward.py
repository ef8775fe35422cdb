def kernel(d_out, w_down, gate, activated):
    d_both, d_gate, d_up = side_by_side(gate.flatten(0, -2))
    with gemm(d_out, w_down) as d:
        g, u_du = tile(gate), d * tile(activated)
        s, root = sigmoid(g), rsqrt(abs(g))
        inverse = g * square(root) * square(root)  # of the gate, in half the instructions of a division
        dg = u_du * (inverse + (1 - s))
        store(dg, into=d_gate)
        store(d * (g - least_gate()) * s, into=d_up)  # so a gate that was zero gives exactly zero
        overlap = row_sum(g * dg + u_du)
    return d_both, overlap
