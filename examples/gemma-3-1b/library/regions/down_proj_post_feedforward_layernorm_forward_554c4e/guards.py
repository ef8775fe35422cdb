def kernel(x, w, t, v):
    assert x.ndim == 2, '`x` must have 2 dimensions'
    assert w.ndim == 2, '`w` must have 2 dimensions'
    assert t.ndim == 2, '`t` must have 2 dimensions'
    assert v.ndim == 1, '`v` must have 1 dimension'
    assert t.shape[0] == x.shape[0], '`t` must have M in dimension 0'
    assert w.shape[1] == x.shape[1], '`w` must have K in dimension 1'
    assert t.shape[1] == w.shape[0], '`t` must have N in dimension 1'
    assert v.shape[0] == w.shape[0], '`v` must have N in dimension 0'
