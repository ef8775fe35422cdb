name: post_feedforward_layernorm_act_fn_down_proj_backward_7ac9cd
about: "Part of the backward pass of gemma-3-1b, from layers.*.post_feedforward_layernorm, layers.*.mlp.act_fn, layers.*.mlp and 1 more."
inputs:
  t1: bf16[M, K]
  v: bf16[K]
  r1: {type: "fp32[M]", values: positive}
  t2: bf16[M, K]
  r2: {type: "fp32[M]", values: positive}
  w: {type: "bf16[K, N]", values: weight}
  t3: bf16[M, N]
  t4: bf16[M, N]
reference: |
  def reference(t1, v, r1, t2, r2, w, t3, t4):
      M = t1.shape[0]
      K = t1.shape[1]
      h1 = t1.float()
      h2 = h1 * (v.float() + 1.0)
      h3 = r1.reshape(M, 1)
      h4 = t2.float()
      total1 = (h2 * h4).sum([-1], keepdim=True)
      h5 = (total1 * -0.5 * r2.reshape(M, 1)).expand(M, K)
      out1 = (h2 * h3 + h5 / K * (h4 ** 1.0 * 2.0)).to(torch.bfloat16)
      product = out1 @ w
      activated1 = F.gelu(t3, approximate='tanh')
      out2 = product * activated1
      total2 = (h1 * (h4 * h3)).sum([-2], keepdim=True)
      out3 = total2.reshape(total2.shape[1]).to(torch.bfloat16)
      h6 = t3.float()
      h7 = h6 * h6
      activated2 = ((h6 + h7 * h6 * 0.044715) * 0.7978845608028654).tanh()
      h8 = h6 * 0.5 * (1 - activated2 * activated2) * ((h7 * 0.134145 + 1) * 0.7978845608028654)
      out4 = ((product * t4).float() * ((activated2 + 1) * 0.5 + h8)).to(torch.bfloat16)
      out5 = activated1 * t4
      return out2, out3, out4, out1, out5
shapes:
  - {M: 16384, K: 1152, N: 6912}
