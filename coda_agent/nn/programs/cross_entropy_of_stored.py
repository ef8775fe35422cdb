def kernel(scratch, labels, statistics, upstream, live, scale, cap, smoothing, even_share, z_loss):
    with tiles(scratch, live_rows=live) as z:
        store(token_gradient(z, labels, statistics, upstream, scale, cap, smoothing, even_share), into=scratch)
    return scratch
