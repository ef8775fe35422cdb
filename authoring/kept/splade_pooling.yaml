name: splade_pooling
about: >-
  SPLADE's sparse vector for each passage: the largest saturated logit of each word, over the passage's tokens.
  After naver/splade, splade/models/transformer_rep.py, Splade.encode. Sizes of BERT-base.
inputs:
  hidden: bf16[B, T, D]
  decoder: {type: "bf16[V, D]", values: weight}
  bias: {type: "bf16[V]", values: {mean: -2, std: 0.5}}
  attention_mask: {type: "int64[B, T]", values: {below: 2}}
reference: |
  def reference(hidden, decoder, bias, attention_mask):
      logits = F.linear(hidden, decoder, bias)
      return (torch.log1p(F.relu(logits)) * attention_mask.unsqueeze(-1)).max(dim=1).values
shapes:
  - {B: 64, T: 256, D: 768, V: 30522}
