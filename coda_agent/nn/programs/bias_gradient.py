def kernel(d_out, live):
    with tiles(d_out) as t:
        total = column_sum(where(row_index() < live, t, 0.0))
    return total
