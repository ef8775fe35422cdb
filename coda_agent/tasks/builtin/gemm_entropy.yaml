name: gemm_entropy
about: The logits' product, then the entropy of each row's softmax.
inputs:
  a: bf16[M, K]
  w: {type: "bf16[V, K]", values: weight}
reference: |
  def reference(a, w):
      logits = (a @ w.T).float()
      return torch.logsumexp(logits, dim=-1) - (logits.softmax(-1) * logits).sum(-1)
shapes:
  - {M: 16384, V: 32768, K: 2048}
