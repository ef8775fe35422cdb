name: gemm_residual_layernorm
about: A projection, its bias and a residual, and then a LayerNorm of the sum, as in a BERT layer.
inputs:
  x: bf16[M, K]
  w: {type: "bf16[D, K]", values: weight}
  bias: bf16[D]
  stream: bf16[M, D]
  gain: bf16[D]
  shift: bf16[D]
  eps: 1e-5
reference: |
  def reference(x, w, bias, stream, gain, shift, eps):
      return F.layer_norm(F.linear(x, w, bias) + stream, gain.shape, gain, shift, eps)
shapes:
  - {M: 16384, K: 768, D: 768}
