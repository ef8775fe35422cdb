def kernel(x, ids, weights, w_gate, w_up, w_down):
    with gemm(x, w_gate.mT, w_up.mT, experts=ids) as (gate, up):
        hidden = store(silu(gate) * up)
    with gemm(hidden, w_down.mT, experts=ids) as acc:
        results = store(acc)
    with combine(results, weights) as mixed:
        out = store(mixed)
    return out
