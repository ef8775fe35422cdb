name: gemm_adaptive_gate
about: The end of a diffusion transformer's sublayer. Each sequence has its own gate on the projection that joins the stream.
inputs:
  a: bf16[B, T, K]
  w: {type: "bf16[N, K]", values: weight}
  bias: bf16[N]
  stream: bf16[B, T, N]
  gate: bf16[B, N]
reference: |
  def reference(a, w, bias, stream, gate):
      return stream + gate[:, None] * F.linear(a, w, bias)
shapes:
  - {B: 16, T: 1024, N: 2048, K: 2048}
