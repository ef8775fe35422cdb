name: input_layernorm_q_proj_k_proj_forward_cd0d0f
about: "Part of the forward pass of gemma-3-1b, from layers.*.input_layernorm, layers.*.self_attn.q_proj, layers.*.self_attn.k_proj and 4 more."
inputs:
  t1: bf16[B, T, K]
  v1: bf16[K]
  w1: {type: "bf16[N, K]", values: weight}
  v2: bf16[256]
  t2: bf16[T, 256]
  t3: bf16[T, 256]
  w2: {type: "bf16[256, K]", values: weight}
  v3: bf16[256]
  w3: {type: "bf16[256, K]", values: weight}
reference: |
  def reference(t1, v1, w1, v2, t2, t3, w2, v3, w3):
      B = t1.shape[0]
      T = t1.shape[1]
      h1 = t1.float()
      mean1 = (h1 ** 2).mean([-1], keepdim=True)
      rstd1 = (mean1 + 1e-06).rsqrt()
      h2 = (h1 * rstd1 * (v1.float() + 1.0)).to(torch.bfloat16)
      h3 = h2.reshape(B * T, h2.shape[2])
      product1 = h3 @ w1.T
      h4 = product1.reshape(B, T, product1.shape[1] // 256, 256)
      h5 = h4.permute(0, 2, 1, 3).float()
      mean2 = (h5 ** 2).mean([-1], keepdim=True)
      rstd2 = (mean2 + 1e-06).rsqrt()
      h6 = (h5 * rstd2 * (v2.float() + 1.0)).to(torch.bfloat16)
      part1 = h6[..., h6.shape[3] // 2:]
      part2 = h6[..., :h6.shape[3] // 2]
      joined1 = torch.cat([-part1, part2], dim=-1)
      product2 = h3 @ w2.T
      h7 = product2.reshape(B, 1, T, product2.shape[1]).float()
      mean3 = (h7 ** 2).mean([-1], keepdim=True)
      rstd3 = (mean3 + 1e-06).rsqrt()
      h8 = (h7 * rstd3 * (v3.float() + 1.0)).to(torch.bfloat16)
      part3 = h8[..., h8.shape[3] // 2:]
      part4 = h8[..., :h8.shape[3] // 2]
      joined2 = torch.cat([-part3, part4], dim=-1)
      h9 = h8 * t2 + joined2 * t3
      product3 = h3 @ w3.T
      out1 = (h6 * t2 + joined1 * t3).permute(0, 2, 1, 3)
      out2 = h9.reshape(B, T, h9.shape[3])
      out3 = product1.reshape(B, T, product1.shape[1])
      out4 = product2.reshape(B, T, product2.shape[1])
      out5 = product3.reshape(B, T, product3.shape[1])
      out6 = mean2.reshape(B, mean2.shape[1], T)
      out7 = mean3.reshape(B, T)
      out8 = mean1.reshape(B, T)
      return out1, out2, out3, out4, out5, out6, out7, out8
multiple_of: {N: 256}
shapes:
  - {B: 64, T: 256, K: 1152, N: 1024}
