name: gemma_sandwich_norm
about: >-
  Gemma 3's output projection, the norm after it, the residual, and the norm before the MLP.
  After transformers, models/gemma3/modeling_gemma3.py, Gemma3DecoderLayer.forward and Gemma3RMSNorm. Sizes of Gemma 3 4B.
inputs:
  attended: bf16[B, T, A]
  o_proj: {type: "bf16[D, A]", values: weight}
  residual: bf16[B, T, D]
  post_weight: {type: "bf16[D]", values: {mean: 0, std: 0.2}}
  pre_weight: {type: "bf16[D]", values: {mean: 0, std: 0.2}}
  eps: 1e-6
reference: |
  def norm(x, weight, eps):
      wide = x.float()
      wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
      return (wide * (1 + weight.float())).to(x.dtype)

  def reference(attended, o_proj, residual, post_weight, pre_weight, eps):
      hidden = residual + norm(F.linear(attended, o_proj), post_weight, eps)
      return hidden, norm(hidden, pre_weight, eps)
shapes:
  - {B: 4, T: 4096, A: 2048, D: 2560}
