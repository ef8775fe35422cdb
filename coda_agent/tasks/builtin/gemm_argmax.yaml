name: gemm_argmax
about: The logits' product, then each row's likeliest token, as in greedy sampling.
inputs:
  a: bf16[M, K]
  w: {type: "bf16[V, K]", values: weight}
reference: |
  def reference(a, w):
      return (a @ w.T).argmax(-1)
shapes:
  - {M: 16384, V: 32768, K: 2048}
