def kernel(larger, difference, labels, statistics, upstream, live, scale, cap):
    with tiles(larger, difference, live_rows=live) as (top, gap):
        store(kl_gradient(*unpacked(top, gap), statistics, upstream, scale, cap), into=larger)
    return larger
