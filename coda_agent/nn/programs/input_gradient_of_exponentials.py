def kernel(exponentials, weight, d_x, origin, labels, statistics, upstream, live, scale, cap):
    with gemm(exponentials, weight, live_rows=live) as acc:
        top, picked, pull = per_row(statistics[:, 1]), per_row(statistics[:, 2]), per_row(statistics[:, 3])
        slope = scale * where(cap > 0, 1 - square(picked / cap), 1.0)
        own = (pull * exp(picked - top) - 1) * slope * table(weight, labels)
        store(per_row(upstream[:, 0]) * (acc * (pull * exp(per_row(origin) - top)) + own), into=d_x)
    return d_x
