name: siglip_loss_backward
about: >-
  The gradients of SigLIP's pairwise sigmoid loss, for embeddings of unit length.
  After transformers, models/siglip/modeling_siglip.py, SiglipModel.forward. Sizes of SigLIP So400m.
inputs:
  text: bf16[N, D]
  image: bf16[N, D]
  logit_scale: {type: "fp32[]", values: {mean: 2.3, std: 0.1}}
  logit_bias: {type: "fp32[]", values: {mean: -10, std: 0.5}}
prepare: |
  def prepare(text, image):
      return {"text": F.normalize(text.float(), dim=-1), "image": F.normalize(text.float() + image.float(), dim=-1)}
reference: |
  def reference(text, image, logit_scale, logit_bias):
      logits = (text @ image.T).float() * logit_scale.exp() + logit_bias
      signs = 2 * torch.eye(logits.shape[0], device=logits.device) - 1
      return -F.logsigmoid(signs * logits).sum(-1).mean()
gradients: [text, image, logit_scale, logit_bias]
shapes:
  - {N: 8192, D: 1152}
