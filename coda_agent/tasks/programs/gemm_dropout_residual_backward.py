def kernel(a, w, bias, stream, p, seed, d_out):
    with tiles(d_out) as upstream:
        dz = dropout(upstream, p, seed)
        d_product = store(dz)
        d_bias = column_sum(dz)
    with gemm(d_product, w) as a_product:
        d_a = store(a_product)
    with gemm(d_product.T, a) as w_product:
        d_w = store(w_product)
    return d_a, d_w, cast(d_bias, bias.dtype)
