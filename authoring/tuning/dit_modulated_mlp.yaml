name: dit_modulated_mlp
about: >-
  A DiT block from its attention's output projection to its MLP's activation. Each image has its own gate, shift and scale.
  After facebookresearch/DiT, models.py, DiTBlock.forward. Sizes of DiT-XL/2 at 256 x 256.
inputs:
  attended: bf16[B, T, D]
  proj_weight: {type: "bf16[D, D]", values: weight}
  proj_bias: {type: "bf16[D]", values: {mean: 0, std: 0.1}}
  x: bf16[B, T, D]
  modulation: {type: "bf16[B, 6*D]", values: {mean: 0, std: 0.5}}
  fc1_weight: {type: "bf16[H, D]", values: weight}
  fc1_bias: {type: "bf16[H]", values: {mean: 0, std: 0.1}}
reference: |
  def reference(attended, proj_weight, proj_bias, x, modulation, fc1_weight, fc1_bias):
      _, _, gate, shift, scale, _ = modulation.unsqueeze(1).chunk(6, dim=-1)
      x = x + gate * F.linear(attended, proj_weight, proj_bias)
      modulated = F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift
      return x, F.gelu(F.linear(modulated, fc1_weight, fc1_bias), approximate="tanh")
shapes:
  - {B: 64, T: 256, D: 1152, H: 4608}
