name: t5_gated_dropout_backward
about: >-
  The gradients of T5's gated feed-forward layer, with dropout on its activation. The two projections are saved.
  After transformers, models/t5/modeling_t5.py, T5DenseGatedActDense. Sizes of Flan-T5-large.
inputs:
  x: bf16[M, D]
  wi_0: {type: "bf16[H, D]", values: weight}
  wi_1: {type: "bf16[H, D]", values: weight}
  wo: {type: "bf16[D, H]", values: weight}
  seed: {type: "int64[]", values: seed}
  p: 0.1
reference: |
  def reference(x, wi_0, wi_1, wo, seed, p):
      gate, linear = F.linear(x, wi_0), F.linear(x, wi_1)
      hidden = dropout(F.gelu(gate, approximate="tanh") * linear, p, seed)
      return F.linear(hidden, wo), gate, linear
gradients: [x, wi_0, wi_1, wo]
saved: [1, 2]
shapes:
  - {M: 16384, D: 1024, H: 2816}
