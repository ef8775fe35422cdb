def kernel(queries, weight, bias, classes, num_boxes, alpha, d_output_0):
    scale = d_output_0 / num_boxes
    pos = -alpha * scale
    neg = (1 - alpha) * scale
    x = queries.flatten(0, 1)
    with gemm(weight, x.T) as acc:
        logits = store(acc + per_row(bias))
    with tiles(logits) as z:
        hit = row_index() == per_column(classes.flatten(0, 1))
        p = sigmoid(where(hit, -z, z))
        q = 1 - p
        d = (p * p) * (p - 2 * (q * log(maximum(q, 1e-30)))) * where(hit, pos, neg)
        g = store(d)
        db = row_sum(d)
    with gemm(g.T, weight) as acc:
        dq = store(acc)
    with gemm(g, x) as acc:
        dw = store(acc)
    return dq.reshape(queries.shape[0], queries.shape[1], queries.shape[2]), dw, cast(db, bf16)
