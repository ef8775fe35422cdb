name: residual_vq_stage
about: >-
  One stage of a residual vector quantizer: each frame's nearest code, and what is left for the next stage.
  After transformers, models/encodec/modeling_encodec.py, EncodecEuclideanCodebook and EncodecResidualVectorQuantizer.encode.
  Sizes of EnCodec at 24 kHz, on clips of 10 seconds.
inputs:
  frames: bf16[B, T, D]
  codebook: {type: "bf16[C, D]", values: {mean: 0, std: 1}}
reference: |
  def reference(frames, codebook):
      flat, codes = frames.flatten(0, 1).float(), codebook.float()
      distances = flat.square().sum(1, keepdim=True) - 2 * flat @ codes.T + codes.square().sum(1)
      nearest = distances.argmin(dim=-1).view(frames.shape[:-1])
      return nearest, frames - F.embedding(nearest, codebook)
shapes:
  - {B: 64, T: 750, D: 128, C: 1024}
