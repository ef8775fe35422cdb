name: gemm_group_scale
about: A product, with every 128 columns divided by their largest magnitude. The last group may be short.
inputs:
  a: bf16[M, K]
  w: {type: "bf16[N, K]", values: weight}
  eps: 1e-6
reference: |
  def reference(a, w, eps):
      z = (a @ w.T).float()
      width = z.shape[1]
      scales = F.pad(z.abs(), (0, -width % 128)).unflatten(1, (-1, 128)).amax(-1) + eps
      return (z / scales.repeat_interleave(128, 1)[:, :width]).to(a.dtype), scales
shapes:
  - {M: 16384, N: 2880, K: 2048}
