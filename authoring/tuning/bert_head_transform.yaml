name: bert_head_transform
about: >-
  The dense layer, GELU and LayerNorm that come before BERT's masked-token decoder.
  After transformers, models/bert/modeling_bert.py, BertPredictionHeadTransform. Sizes of BERT-large.
inputs:
  hidden: bf16[B, T, D]
  weight: {type: "bf16[D, D]", values: weight}
  bias: {type: "bf16[D]", values: {mean: 0, std: 0.1}}
  norm_weight: {type: "bf16[D]", values: {mean: 1, std: 0.1}}
  norm_bias: {type: "bf16[D]", values: {mean: 0, std: 0.1}}
  eps: 1e-12
reference: |
  def reference(hidden, weight, bias, norm_weight, norm_bias, eps):
      hidden = F.gelu(F.linear(hidden, weight, bias))
      return F.layer_norm(hidden, norm_weight.shape, norm_weight, norm_bias, eps)
shapes:
  - {B: 32, T: 512, D: 1024}
