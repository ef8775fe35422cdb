def kernel(x, weight, bias, d_logits, labels, statistics, upstream, live, scale, cap, smoothing, even_share, z_loss):
    with gemm(x, weight.T, live_rows=live) as acc:
        z = cast(acc + per_column(bias), x.dtype)
        store(token_gradient(z, labels, statistics, upstream, scale, cap, smoothing, even_share), into=d_logits)
    return d_logits
