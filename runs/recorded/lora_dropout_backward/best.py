def kernel(x, weight, lora_a, lora_b, seed, p, scaling, low, d_output_0):
    dy = d_output_0
    with gemm(dy, lora_b) as acc:
        dlow = store(acc * scaling)
    with gemm(dy.T, low) as acc:
        db = store(acc * scaling)
    with gemm(dy @ weight, dlow @ lora_a) as (base, adapter):
        dx = store(base + dropout(adapter, p, seed))
        xd = store(dropout(tile(x), p, seed))
    with gemm(dlow.T, xd) as acc:
        da = store(acc)
    return dx, da, db
