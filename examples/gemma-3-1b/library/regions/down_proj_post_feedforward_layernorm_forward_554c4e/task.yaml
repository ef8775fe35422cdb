name: down_proj_post_feedforward_layernorm_forward_554c4e
about: "Part of the forward pass of gemma-3-1b, from layers.*.mlp.down_proj, layers.*.post_feedforward_layernorm."
inputs:
  x: bf16[M, K]
  w: {type: "bf16[N, K]", values: weight}
  t: bf16[M, N]
  v: bf16[N]
reference: |
  def reference(x, w, t, v):
      M = x.shape[0]
      out1 = x @ w.T
      h1 = out1.float()
      mean = (h1 ** 2).mean([-1], keepdim=True)
      rstd = (mean + 1e-06).rsqrt()
      out2 = t + (h1 * rstd * (v.float() + 1.0)).to(torch.bfloat16)
      out3 = mean.reshape(M)
      return out3, out2, out1
shapes:
  - {M: 16384, K: 6912, N: 1152}
