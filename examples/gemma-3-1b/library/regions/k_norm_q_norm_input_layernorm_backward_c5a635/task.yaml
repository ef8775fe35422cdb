name: k_norm_q_norm_input_layernorm_backward_c5a635
about: "Part of the backward pass of gemma-3-1b, from layers.*.self_attn, layers.*.self_attn.k_norm, layers.*.self_attn.q_norm and 4 more."
inputs:
  t1: bf16[B, T, 256]
  t2: bf16[T, 256]
  t3: bf16[T, 256]
  v1: bf16[256]
  r1: {type: "fp32[B, T]", values: positive}
  t4: bf16[B, T, 256]
  r2: {type: "fp32[B, T]", values: positive}
  t5: bf16[B, T, N, 256]
  v2: bf16[256]
  t6: fp32[B, N, T]
  t7: bf16[B, T, N, 256]
  t8: fp32[B, N, T]
  t9: bf16[B, T, P]
  x: bf16[B, T, 256]
  w1: {type: "bf16[256, P]", values: weight}
  w2: {type: "bf16[256, P]", values: weight}
  w3: {type: "bf16[256*N, P]", values: weight}
  v3: bf16[P]
  r3: {type: "fp32[B, T]", values: positive}
  t10: bf16[B, T, P]
  r4: {type: "fp32[B, T]", values: positive}
reference: |
  def reference(t1, t2, t3, v1, r1, t4, r2, t5, v2, t6, t7, t8, t9, x, w1, w2, w3, v3, r3, t10, r4):
      B = t1.shape[0]
      T = t1.shape[1]
      N = t5.shape[2]
      P = t9.shape[2]
      h1 = t5.permute(0, 2, 1, 3)
      h2 = torch.full([B, 1, T, t1.shape[2]], 0, dtype=torch.bfloat16, device=t1.device)
      h3 = t1.reshape(B, 1, T, t1.shape[2])
      h4 = h3 * t2
      part1 = h4[..., :h4.shape[3] // 2]
      part2 = h4[..., h4.shape[3] // 2:]
      h5 = h2.slice_scatter(part2, dim=-1, end=h2.shape[3] // 2)
      h6 = h2.slice_scatter(-part1, dim=-1, start=h2.shape[3] // 2) + h5 + h3 * t3
      h7 = h6.float()
      h8 = h7 * (v1.float() + 1.0)
      h9 = r1.reshape(B, 1, T, 1)
      h10 = t4.reshape(B, 1, T, t4.shape[2]).float()
      total1 = (h8 * h10).sum([-1], keepdim=True)
      h11 = total1 * -0.5 * r2.reshape(B, 1, T, 1)
      h12 = h10 ** 1.0 * 2.0
      h13 = h11.expand(B, 1, T, t1.shape[2]) / t1.shape[2] * h12
      h14 = (h8 * h9 + h13).to(torch.bfloat16)
      h15 = torch.full([B, N, T, t1.shape[2]], 0, dtype=torch.bfloat16, device=t1.device)
      h16 = h1 * t2
      part3 = h16[..., :h16.shape[3] // 2]
      part4 = h16[..., h16.shape[3] // 2:]
      h17 = h15.slice_scatter(part4, dim=-1, end=h15.shape[3] // 2)
      h18 = h15.slice_scatter(-part3, dim=-1, start=h15.shape[3] // 2) + h17 + h1 * t3
      h19 = h18.float()
      h20 = h19 * (v2.float() + 1.0)
      h21 = t6.reshape(B, N, T, 1)
      h22 = t7.permute(0, 2, 1, 3).float()
      total2 = (h20 * h22).sum([-1], keepdim=True)
      h23 = total2 * -0.5 * t8.reshape(B, N, T, 1)
      h24 = h23.expand(B, N, T, t1.shape[2])
      h25 = (h20 * h21 + h24 / t1.shape[2] * (h22 ** 1.0 * 2.0)).to(torch.bfloat16)
      out1 = h25.permute(0, 2, 1, 3)
      total3 = (h7 * (h10 * h9)).sum([-4, -3, -2], keepdim=True)
      out2 = total3.reshape(total3.shape[3]).to(torch.bfloat16)
      total4 = (h19 * (h22 * h21)).sum([-4, -3, -2], keepdim=True)
      out3 = total4.reshape(total4.shape[3]).to(torch.bfloat16)
      product1 = x.reshape(B * T, x.shape[2]) @ w1
      product2 = h14.reshape(B * T, h14.shape[3]) @ w2
      h26 = product2.reshape(B, T, product2.shape[1])
      product3 = out1.reshape(B * T, out1.shape[2] * out1.shape[3]) @ w3
      h27 = product3.reshape(B, T, product3.shape[1])
      h28 = (product1.reshape(B, T, product1.shape[1]) + h26 + h27).float()
      h29 = v3.float() + 1.0
      h30 = h28 * h29
      h31 = r3.reshape(B, T, 1)
      h32 = t10.float()
      total5 = (h30 * h32).sum([-1], keepdim=True)
      h33 = total5 * -0.5 * r4.reshape(B, T, 1)
      h34 = h32 ** 1.0 * 2.0
      h35 = h33.expand(B, T, P) / P * h34
      out4 = t9 + (h30 * h31 + h35).to(torch.bfloat16)
      h36 = h32 * h31
      out5 = (h36 * h29).to(torch.bfloat16)
      total6 = (h28 * h36).sum([-3, -2], keepdim=True)
      out6 = total6.reshape(total6.shape[2]).to(torch.bfloat16)
      out7 = h14.reshape(B, T, h14.shape[3])
      return out7, out1, out2, out3, out4, out5, out6
shapes:
  - {B: 64, T: 256, N: 4, P: 1152}
