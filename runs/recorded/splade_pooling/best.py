def kernel(hidden, decoder, bias, attention_mask):
    B = hidden.shape[0]
    T = hidden.shape[1]
    V = decoder.shape[0]
    D = decoder.shape[1]
    with tiles(attention_mask) as keep:
        flag = where(keep != 0, 1.0, 0.0)
        first = row_argmax(flag)
        alive = row_max(flag)
    # A masked token is replaced by a kept one of its passage, which leaves the maximum as it is.
    with tiles(hidden) as h:
        other = table(hidden.reshape(B * T, D), (row_index() // T) * T + per_row(first[:, None]))
        filled = store(where(per_row(attention_mask) != 0, h, other))
    with gemm(decoder[None].expand(B, V, D), filled.mT) as acc:
        best = row_max(acc)
    return cast(log1p(relu(best + bias[None])) * alive[:, None], bf16)
