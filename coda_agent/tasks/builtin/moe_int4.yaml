name: moe_int4
about: A mixture-of-experts layer with 4-bit weights. Each token goes through the SwiGLU of its k experts.
inputs:
  x: bf16[T, D]
  ids: {type: "int32[T, k]", values: {experts: E}}
  weights: fp32[T, k]
  w_gate: {type: "bf16[E, H, D]", quantized: {format: int4, group: 64}}
  w_up: {type: "bf16[E, H, D]", quantized: {format: int4, group: 64}}
  w_down: {type: "bf16[E, D, H]", quantized: {format: int4, group: 64}}
reference: |
  def reference(x, ids, weights, w_gate, w_up, w_down):
      out = torch.zeros_like(x, dtype=torch.float32)
      for expert in range(len(w_gate)):
          token, slot = torch.where(ids == expert)
          rows = x[token]
          hidden = F.silu(rows @ w_gate[expert].T) * (rows @ w_up[expert].T)
          results = hidden @ w_down[expert].T
          out.index_add_(0, token, results * weights[token, slot, None])
      return out.to(x.dtype)
baseline: |
  def baseline(x, ids, weights, w_gate, w_up, w_down):
      experts, order = ids.flatten().sort()
      ends = torch.searchsorted(experts, torch.arange(len(w_gate), device=ids.device), right=True, out_int32=True)
      rows = x[order // ids.shape[1]]
      hidden = F.silu(F.grouped_mm(rows, w_gate.mT, offs=ends)) * F.grouped_mm(rows, w_up.mT, offs=ends)
      results = F.grouped_mm(hidden, w_down.mT, offs=ends)[order.argsort()]
      return (results.unflatten(0, ids.shape) * weights[..., None]).sum(1).to(x.dtype)
prepare: |
  def prepare(weights):
      return {"weights": torch.randn_like(weights).softmax(-1)}
multiple_of: {D: 8, H: 8}  # for the baseline, whose rows must be aligned to 16 bytes
shapes:
  - {T: 64, D: 7168, H: 256, E: 256, k: 8}
  - {T: 512, D: 1024, H: 512, E: 8, k: 2}
