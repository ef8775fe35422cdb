def kernel(text, image, logit_scale, logit_bias, d_loss):
    scale = exp(logit_scale)
    with gemm(text, image.T) as cosines:
        signs = where(row_index() == column_index(), 1.0, -1.0)
        slope = -signs * sigmoid(-signs * (cosines * scale + logit_bias))
        slopes = store(slope)
        by_scale = row_sum(slope * cosines)
        by_bias = row_sum(slope)
    share = d_loss / text.shape[0]
    with gemm(slopes, image) as acc:
        d_text = store(acc * (share * scale))
    with gemm(slopes.T, text) as acc:
        d_image = store(acc * (share * scale))
    return d_text, d_image, sum(by_scale) * share * scale, sum(by_bias) * share
