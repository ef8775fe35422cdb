name: bitnet_linear
about: >-
  A BitNet layer in training: RMSNorm, activations rounded to 8 bits for each token, and weights rounded to -1, 0 or 1.
  After transformers, integrations/bitnet.py, AutoBitLinear, ActQuant and WeightQuant. Sizes of BitNet b1.58 2B's down projection.
inputs:
  x: bf16[M, K]
  norm_weight: {type: "bf16[K]", values: {mean: 1, std: 0.1}}
  weight: {type: "bf16[N, K]", values: weight}
  eps: 1e-5
reference: |
  def to_eight_bits(x):
      steps = 127 / x.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-5)
      return ((x.float() * steps).round().clamp(-128, 127) / steps).to(x.dtype)

  def to_ternary(w):
      size = w.float().abs().mean().clamp(min=1e-5)
      return ((w.float() / size).round().clamp(-1, 1) * size).to(w.dtype)

  def reference(x, norm_weight, weight, eps):
      return F.linear(to_eight_bits(F.rms_norm(x, norm_weight.shape, norm_weight, eps)), to_ternary(weight))
shapes:
  - {M: 8192, K: 6912, N: 2560}
