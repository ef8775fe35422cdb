def kernel(hidden, weight, correction, groups, top_groups, top_k, scaling):
    with gemm(hidden, weight.T) as acc:
        scores = store(sigmoid(acc), dtype=fp32)
        best_two, _ = group_topk(sigmoid(acc) + per_column(correction), weight.shape[0] // groups, 2)
    group_scores = best_two[:, :, 0] + best_two[:, :, 1]
    best_groups, _ = row_topk(group_scores, top_groups)
    with tiles(scores) as s:
        allowed = per_group(group_scores) >= per_row(best_groups[:, -1])
        _, chosen = row_topk(where(allowed, s + per_column(correction), -inf), top_k)
    with tiles(gather(scores, chosen)) as w:
        weights = store(scaling * w / (row_sum(w) + 1e-20))
    return weights, chosen
