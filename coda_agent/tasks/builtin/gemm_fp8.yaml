name: gemm_fp8
about: A projection of a few tokens, as in decoding, by an fp8 weight with a scale for each channel.
inputs:
  x: bf16[M, K]
  w: {type: "bf16[N, K]", quantized: fp8}
reference: |
  def reference(x, w):
      return x @ w.T
shapes:
  - {M: 16, N: 8192, K: 8192}
