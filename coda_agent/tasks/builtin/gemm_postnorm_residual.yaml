name: gemm_postnorm_residual
about: An RMSNorm of a projection's own output, and then a residual, as in OLMo 2 and Gemma.
inputs:
  x: bf16[M, K]
  w: {type: "bf16[D, K]", values: weight}
  gain: bf16[D]
  stream: bf16[M, D]
  eps: 1e-6
reference: |
  def reference(x, w, gain, stream, eps):
      return stream + F.rms_norm(x @ w.T, gain.shape, gain, eps)
shapes:
  - {M: 16384, K: 2048, D: 2048}
