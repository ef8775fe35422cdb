name: router_topk
about: A router's product, then each token's best `k` experts, and a softmax over their logits.
inputs:
  x: bf16[M, K]
  w: {type: "bf16[E, K]", values: weight}
  k: 4
reference: |
  def reference(x, w, k):
      logits, experts = (x @ w.T).float().topk(k)
      return logits.softmax(-1), experts
shapes:
  - {M: 16384, E: 128, K: 2048}
