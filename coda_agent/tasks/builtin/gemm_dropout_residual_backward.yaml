name: gemm_dropout_residual_backward
about: The backward pass of gemm_dropout_residual, derived by autograd. It repeats the mask from the seed.
inputs:
  a: bf16[M, K]
  w: {type: "bf16[N, K]", values: weight}
  bias: bf16[N]
  stream: bf16[M, N]
  p: 0.1
  seed: {type: "int64[]", values: seed}
reference: |
  def reference(a, w, bias, stream, p, seed):
      out = stream + dropout(F.linear(a, w, bias), p, seed)
      return out
gradients: [a, w, bias]
shapes:
  - {M: 16384, N: 2048, K: 2048}
