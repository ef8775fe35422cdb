name: gemm_int4
about: A projection of a few tokens, as in decoding, by a 4-bit weight with group scales and zero points.
inputs:
  x: bf16[M, K]
  w: {type: "bf16[N, K]", quantized: {format: int4, group: 128}}
reference: |
  def reference(x, w):
      return x @ w.T
shapes:
  - {M: 16, N: 8192, K: 8192}
