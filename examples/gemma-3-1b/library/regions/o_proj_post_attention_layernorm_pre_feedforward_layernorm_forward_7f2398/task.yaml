name: o_proj_post_attention_layernorm_pre_feedforward_layernorm_forward_7f2398
about: "Part of the forward pass of gemma-3-1b, from layers.*.self_attn.o_proj, layers.*.post_attention_layernorm, layers.*.pre_feedforward_layernorm and 4 more."
inputs:
  x: bf16[M, K]
  w1: {type: "bf16[N, K]", values: weight}
  t: bf16[M, N]
  v1: bf16[N]
  v2: bf16[N]
  w2: {type: "bf16[P, N]", values: weight}
  w3: {type: "bf16[P, N]", values: weight}
reference: |
  def reference(x, w1, t, v1, v2, w2, w3):
      M = x.shape[0]
      out1 = x @ w1.T
      h1 = out1.float()
      mean1 = (h1 ** 2).mean([-1], keepdim=True)
      rstd1 = (mean1 + 1e-06).rsqrt()
      out2 = t + (h1 * rstd1 * (v1.float() + 1.0)).to(torch.bfloat16)
      h2 = out2.float()
      mean2 = (h2 ** 2).mean([-1], keepdim=True)
      rstd2 = (mean2 + 1e-06).rsqrt()
      h3 = (h2 * rstd2 * (v2.float() + 1.0)).to(torch.bfloat16)
      out3 = h3 @ w2.T
      activated = F.gelu(out3, approximate='tanh')
      out4 = h3 @ w3.T
      out5 = activated * out4
      out6 = mean1.reshape(M)
      out7 = mean2.reshape(M)
      return out6, out5, out2, out1, out3, out4, out7
shapes:
  - {M: 16384, K: 1024, N: 1152, P: 6912}
