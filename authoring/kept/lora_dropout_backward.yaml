name: lora_dropout_backward
about: >-
  The gradients of a frozen projection with a LoRA adapter, whose input goes through dropout. The low-rank activation is saved.
  After PEFT, peft/tuners/lora/layer.py, Linear.forward. Sizes of Llama 3.1 8B's query projection, at rank 16.
inputs:
  x: bf16[M, K]
  weight: {type: "bf16[N, K]", values: weight}
  lora_a: {type: "bf16[R, K]", values: weight}
  lora_b: {type: "bf16[N, R]", values: weight}
  seed: {type: "int64[]", values: seed}
  p: 0.05
  scaling: 2.0
reference: |
  def reference(x, weight, lora_a, lora_b, seed, p, scaling):
      low = F.linear(dropout(x, p, seed), lora_a)
      return F.linear(x, weight) + F.linear(low, lora_b) * scaling, low
gradients: [x, lora_a, lora_b]
saved: [1]
shapes:
  - {M: 8192, K: 4096, N: 4096, R: 16}
