name: k_norm_q_norm_input_layernorm_backward_780dc2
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
  t8: bf16[B, K, T, 256]
  w1: {type: "bf16[256, P]", values: weight}
  t9: bf16[B, K, T, 256]
  v2: bf16[256]
  r1: {type: "fp32[B, T]", values: positive}
  t10: bf16[B, T, 256]
  r2: {type: "fp32[B, T]", values: positive}
  w2: {type: "bf16[256, P]", values: weight}
  w3: {type: "bf16[256*K, P]", values: weight}
  v3: bf16[P]
  r3: {type: "fp32[B, T]", values: positive}
  t11: bf16[B, T, P]
  r4: {type: "fp32[B, T]", values: positive}
reference: |
  def reference(t1, t2, t3, v1, t4, t5, t6, t7, t8, w1, t9, v2, r1, t10, r2, w2, w3, v3, r3, t11, r4):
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
      total2 = (h6 * (h9 * h8)).sum([-4, -3, -2], keepdim=True)
      out2 = total2.reshape(total2.shape[3]).to(torch.bfloat16)
      h13 = t8.reshape(B, 1, K, T, t8.shape[3])
      total3 = h13.sum([-3], keepdim=True)
      product1 = total3.reshape(B * T, total3.shape[4]) @ w1
      h14 = torch.full([B, 1, T, t1.shape[3]], 0, dtype=torch.bfloat16, device=t1.device)
      h15 = t9.reshape(B, 1, K, T, t9.shape[3])
      total4 = h15.sum([-3], keepdim=True)
      h16 = total4.reshape(B, 1, T, total4.shape[4])
      h17 = h16 * t2
      part3 = h17[..., :h17.shape[3] // 2]
      part4 = h17[..., h17.shape[3] // 2:]
      h18 = h14.slice_scatter(part4, dim=-1, end=h14.shape[3] // 2)
      h19 = h14.slice_scatter(-part3, dim=-1, start=h14.shape[3] // 2) + h18 + h16 * t3
      h20 = h19.float()
      h21 = h20 * (v2.float() + 1.0)
      h22 = r1.reshape(B, 1, T, 1)
      h23 = t10.reshape(B, 1, T, t10.shape[2]).float()
      total5 = (h21 * h23).sum([-1], keepdim=True)
      h24 = total5 * -0.5 * r2.reshape(B, 1, T, 1)
      h25 = h23 ** 1.0 * 2.0
      h26 = h24.expand(B, 1, T, t1.shape[3]) / t1.shape[3] * h25
      h27 = (h21 * h22 + h26).to(torch.bfloat16)
      product2 = h27.reshape(B * T, h27.shape[3]) @ w2
      h28 = product2.reshape(B, T, product2.shape[1])
      product3 = out1.reshape(B * T, out1.shape[2] * out1.shape[3]) @ w3
      h29 = product3.reshape(B, T, product3.shape[1])
      h30 = (product1.reshape(B, T, product1.shape[1]) + h28 + h29).float()
      h31 = v3.float() + 1.0
      h32 = h30 * h31
      h33 = r3.reshape(B, T, 1)
      h34 = t11.float()
      total6 = (h32 * h34).sum([-1], keepdim=True)
      h35 = total6 * -0.5 * r4.reshape(B, T, 1)
      h36 = h34 ** 1.0 * 2.0
      h37 = h35.expand(B, T, P) / P * h36
      out3 = t7 + (h32 * h33 + h37).to(torch.bfloat16)
      h38 = h34 * h33
      out4 = (h38 * h31).to(torch.bfloat16)
      total7 = (h30 * h38).sum([-3, -2], keepdim=True)
      out5 = total7.reshape(total7.shape[2]).to(torch.bfloat16)
      total8 = (h20 * (h23 * h22)).sum([-4, -3, -2], keepdim=True)
      out6 = total8.reshape(total8.shape[3]).to(torch.bfloat16)
      out7 = h27.reshape(B, T, h27.shape[3])
      out8 = total3.reshape(B, T, total3.shape[4])
      return out1, out2, out3, out7, out4, out5, out8, out6
shapes:
  - {B: 64, T: 256, K: 4, P: 1152}
