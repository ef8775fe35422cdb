name: k_norm_q_norm_input_layernorm_backward_efef84
about: "Part of the backward pass of gemma-3-1b, from layers.*.self_attn, layers.*.self_attn.k_norm, layers.*.self_attn.q_norm and 4 more."
inputs:
  t1: bf16[B, T, K, 256]
  t2: bf16[T, 256]
  t3: bf16[T, 256]
  v1: bf16[256]
  t4: fp32[B, K, T]
  t5: bf16[B, T, K, 256]
  t6: fp32[B, K, T]
  t7: bf16[B, T, P]
  t8: bf16[B, T, 256]
  t9: bf16[B, T, 256]
  w1: {type: "bf16[256, P]", values: weight}
  t10: bf16[B, T, 256]
  t11: bf16[B, T, 256]
  v2: bf16[256]
  r1: {type: "fp32[B, T]", values: positive}
  t12: bf16[B, T, 256]
  r2: {type: "fp32[B, T]", values: positive}
  w2: {type: "bf16[256, P]", values: weight}
  w3: {type: "bf16[256*K, P]", values: weight}
  v3: bf16[P]
  r3: {type: "fp32[B, T]", values: positive}
  t13: bf16[B, T, P]
  r4: {type: "fp32[B, T]", values: positive}
reference: |
  def reference(t1, t2, t3, v1, t4, t5, t6, t7, t8, t9, w1, t10, t11, v2, r1, t12, r2, w2, w3, v3, r3, t13, r4):
      B = t1.shape[0]
      K = t1.shape[2]
      T = t1.shape[1]
      P = t7.shape[2]
      h1 = t1.permute(0, 2, 1, 3)
      h2 = torch.full([B, K, T, t1.shape[3]], 0, dtype=torch.bfloat16, device=t1.device)
      h3 = h1 * t2
      part1 = h3[..., :h3.shape[3] // 2]
      part2 = h3[..., h3.shape[3] // 2:]
      h4 = h2.slice_scatter(part2, dim=-1, end=h2.shape[3] // 2)
      h5 = h2.slice_scatter(-part1, dim=-1, start=h2.shape[3] // 2) + h4 + h1 * t3
      h6 = h5.float()
      h7 = h6 * (v1.float() + 1.0)
      h8 = t4.reshape(B, K, T, 1)
      h9 = t5.permute(0, 2, 1, 3).float()
      total1 = (h7 * h9).sum([-1], keepdim=True)
      h10 = total1 * -0.5 * t6.reshape(B, K, T, 1)
      h11 = h10.expand(B, K, T, t1.shape[3])
      h12 = (h7 * h8 + h11 / t1.shape[3] * (h9 ** 1.0 * 2.0)).to(torch.bfloat16)
      out1 = h12.permute(0, 2, 1, 3)
      h13 = t9.reshape(B, 1, T, t9.shape[2])
      h14 = t8.reshape(B, 1, T, t8.shape[2]) + h13
      product1 = h14.reshape(B * T, h14.shape[3]) @ w1
      h15 = torch.full([B, 1, T, t1.shape[3]], 0, dtype=torch.bfloat16, device=t1.device)
      h16 = t11.reshape(B, 1, T, t11.shape[2])
      h17 = t10.reshape(B, 1, T, t10.shape[2]) + h16
      h18 = h17 * t2
      part3 = h18[..., :h18.shape[3] // 2]
      part4 = h18[..., h18.shape[3] // 2:]
      h19 = h15.slice_scatter(part4, dim=-1, end=h15.shape[3] // 2)
      h20 = h15.slice_scatter(-part3, dim=-1, start=h15.shape[3] // 2) + h19 + h17 * t3
      h21 = h20.float()
      h22 = h21 * (v2.float() + 1.0)
      h23 = r1.reshape(B, 1, T, 1)
      h24 = t12.reshape(B, 1, T, t12.shape[2]).float()
      total2 = (h22 * h24).sum([-1], keepdim=True)
      h25 = total2 * -0.5 * r2.reshape(B, 1, T, 1)
      h26 = h24 ** 1.0 * 2.0
      h27 = h25.expand(B, 1, T, t1.shape[3]) / t1.shape[3] * h26
      h28 = (h22 * h23 + h27).to(torch.bfloat16)
      product2 = h28.reshape(B * T, h28.shape[3]) @ w2
      h29 = product2.reshape(B, T, product2.shape[1])
      product3 = out1.reshape(B * T, out1.shape[2] * out1.shape[3]) @ w3
      h30 = product3.reshape(B, T, product3.shape[1])
      h31 = (product1.reshape(B, T, product1.shape[1]) + h29 + h30).float()
      h32 = v3.float() + 1.0
      h33 = h31 * h32
      h34 = r3.reshape(B, T, 1)
      h35 = t13.float()
      total3 = (h33 * h35).sum([-1], keepdim=True)
      h36 = total3 * -0.5 * r4.reshape(B, T, 1)
      h37 = h35 ** 1.0 * 2.0
      h38 = h36.expand(B, T, P) / P * h37
      out2 = t7 + (h33 * h34 + h38).to(torch.bfloat16)
      total4 = (h6 * (h9 * h8)).sum([-4, -3, -2], keepdim=True)
      out3 = total4.reshape(total4.shape[3]).to(torch.bfloat16)
      h39 = h35 * h34
      out4 = (h39 * h32).to(torch.bfloat16)
      total5 = (h31 * h39).sum([-3, -2], keepdim=True)
      out5 = total5.reshape(total5.shape[2]).to(torch.bfloat16)
      total6 = (h21 * (h24 * h23)).sum([-4, -3, -2], keepdim=True)
      out6 = total6.reshape(total6.shape[3]).to(torch.bfloat16)
      out7 = h14.reshape(B, T, h14.shape[3])
      out8 = h28.reshape(B, T, h28.shape[3])
      return out1, out2, out3, out7, out4, out5, out6, out8
shapes:
  - {B: 64, T: 256, K: 4, P: 1152}
