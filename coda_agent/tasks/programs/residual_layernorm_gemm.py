def kernel(attended, w_out, stream, gain, shift, w_up, eps):
    with gemm(attended, w_out.T) as acc:
        hidden = cast(acc + tile(stream), stream.dtype)
        new_stream = store(hidden)
        centred = hidden - row_mean(hidden)
        normed = store(centred * rsqrt(row_var(hidden) + eps) * per_column(gain) + per_column(shift))
    with gemm(normed, w_up.T) as product:
        out = store(product)
    return new_stream, out
