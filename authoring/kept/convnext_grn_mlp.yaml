name: convnext_grn_mlp
about: >-
  ConvNeXt V2's pointwise MLP, with global response normalization over each image, and the residual. Channels come last.
  After transformers, models/convnextv2/modeling_convnextv2.py, ConvNextV2Layer and ConvNextV2GRN.
  Sizes of the third stage of ConvNeXt V2-Base at 224 x 224.
inputs:
  features: bf16[B, Y, X, C]
  up_weight: {type: "bf16[4*C, C]", values: weight}
  up_bias: {type: "bf16[4*C]", values: {mean: 0, std: 0.1}}
  grn_weight: {type: "bf16[4*C]", values: {mean: 0, std: 0.5}}
  grn_bias: {type: "bf16[4*C]", values: {mean: 0, std: 0.1}}
  down_weight: {type: "bf16[C, 4*C]", values: weight}
  down_bias: {type: "bf16[C]", values: {mean: 0, std: 0.1}}
  residual: bf16[B, Y, X, C]
reference: |
  def reference(features, up_weight, up_bias, grn_weight, grn_bias, down_weight, down_bias, residual):
      hidden = F.gelu(F.linear(features, up_weight, up_bias))
      response = torch.linalg.vector_norm(hidden, dim=(1, 2), keepdim=True)
      share = response / (response.mean(dim=-1, keepdim=True) + 1e-6)
      hidden = hidden + grn_weight * (hidden * share) + grn_bias
      return residual + F.linear(hidden, down_weight, down_bias)
shapes:
  - {B: 128, Y: 14, X: 14, C: 512}
