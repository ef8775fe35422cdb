name: triangle_gates
about: >-
  The norm and the two masked, gated projections that start a triangle multiplication over the pairs of a protein's residues.
  After transformers, models/esm/modeling_esmfold.py, EsmFoldTriangleMultiplicativeUpdate.forward. Sizes of ESMFold.
inputs:
  pairs: bf16[L, L, C]
  mask: bool[L, L]
  norm_weight: {type: "bf16[C]", values: {mean: 1, std: 0.1}}
  norm_bias: {type: "bf16[C]", values: {mean: 0, std: 0.1}}
  a_weight: {type: "bf16[C, C]", values: weight}
  a_bias: {type: "bf16[C]", values: {mean: 0, std: 0.1}}
  a_gate_weight: {type: "bf16[C, C]", values: weight}
  a_gate_bias: {type: "bf16[C]", values: {mean: 1, std: 0.1}}
  b_weight: {type: "bf16[C, C]", values: weight}
  b_bias: {type: "bf16[C]", values: {mean: 0, std: 0.1}}
  b_gate_weight: {type: "bf16[C, C]", values: weight}
  b_gate_bias: {type: "bf16[C]", values: {mean: 1, std: 0.1}}
reference: |
  def reference(pairs, mask, norm_weight, norm_bias, a_weight, a_bias, a_gate_weight, a_gate_bias,
                b_weight, b_bias, b_gate_weight, b_gate_bias):
      z = F.layer_norm(pairs, norm_weight.shape, norm_weight, norm_bias)
      keep = mask.unsqueeze(-1)
      a = keep * torch.sigmoid(F.linear(z, a_gate_weight, a_gate_bias)) * F.linear(z, a_weight, a_bias)
      b = keep * torch.sigmoid(F.linear(z, b_gate_weight, b_gate_bias)) * F.linear(z, b_weight, b_bias)
      return a, b
shapes:
  - {L: 384, C: 128}
