name: pre_feedforward_layernorm_up_proj_gate_proj_backward_79f8b5
about: "Part of the backward pass of gemma-3-1b, from layers.*.pre_feedforward_layernorm, layers.*.mlp.up_proj, layers.*.mlp.gate_proj and 1 more."
inputs:
  x1: bf16[M, K]
  w1: {type: "bf16[K, N]", values: weight}
  x2: bf16[M, K]
  w2: {type: "bf16[K, N]", values: weight}
  t1: bf16[M, N]
  r1: {type: "fp32[M]", values: positive}
  t2: bf16[M, N]
  v1: bf16[N]
  r2: {type: "fp32[M]", values: positive}
  t3: bf16[M, N]
  r3: {type: "fp32[M]", values: positive}
  v2: bf16[N]
  r4: {type: "fp32[M]", values: positive}
reference: |
  def reference(x1, w1, x2, w2, t1, r1, t2, v1, r2, t3, r3, v2, r4):
      M = x1.shape[0]
      N = w1.shape[1]
      product1 = x1 @ w1
      product2 = x2 @ w2
      h1 = (product1 + product2).float()
      h2 = t1.float()
      h3 = r1.reshape(M, 1)
      h4 = h2 * h3
      total1 = (h1 * h4).sum([-2], keepdim=True)
      out1 = total1.reshape(total1.shape[1]).to(torch.bfloat16)
      h5 = v1.float() + 1.0
      h6 = h1 * h5
      total2 = (h6 * h2).sum([-1], keepdim=True)
      h7 = (total2 * -0.5 * r2.reshape(M, 1)).expand(M, N)
      h8 = (h6 * h3 + h7 / N * (h2 ** 1.0 * 2.0)).to(torch.bfloat16)
      out2 = t2 + h8
      h9 = out2.float()
      h10 = t3.float()
      h11 = r3.reshape(M, 1)
      total3 = (h9 * (h10 * h11)).sum([-2], keepdim=True)
      out3 = total3.reshape(total3.shape[1]).to(torch.bfloat16)
      out4 = (h4 * h5).to(torch.bfloat16)
      h12 = h9 * (v2.float() + 1.0)
      total4 = (h12 * h10).sum([-1], keepdim=True)
      h13 = (total4 * -0.5 * r4.reshape(M, 1)).expand(M, N)
      out5 = (h12 * h11 + h13 / N * (h10 ** 1.0 * 2.0)).to(torch.bfloat16)
      return out1, out3, out4, out2, out5
shapes:
  - {M: 16384, K: 6912, N: 1152}
