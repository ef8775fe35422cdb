def kernel(moved, places, factor, like):
    with tiles(moved) as _:
        out = store(where(per_row(places) < 0, 0.0, table(moved, places) * per_row(factor)), dtype=like.dtype)
    return out
