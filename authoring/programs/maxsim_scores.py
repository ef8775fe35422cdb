def kernel(queries, pages):
    with gemm(queries.flatten(0, 1), pages.mT) as acc:
        best = row_max(acc)
    by_query = best.view(pages.shape[0], queries.shape[0], queries.shape[1])
    return cast(row_sum(by_query), bf16).T
