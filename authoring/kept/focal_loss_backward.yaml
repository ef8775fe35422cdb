name: focal_loss_backward
about: >-
  The gradients of a detector's class head under the sigmoid focal loss. A query whose class is C matches no object.
  After transformers, loss/loss_deformable_detr.py, loss_labels, and loss/loss_for_object_detection.py, sigmoid_focal_loss.
  Sizes of Deformable DETR on the classes of LVIS.
inputs:
  queries: bf16[B, Q, D]
  weight: {type: "bf16[C, D]", values: weight}
  bias: {type: "bf16[C]", values: {mean: -4.6, std: 0.5}}
  classes: {type: "int64[B, Q]", values: {below: C + 1}}
  num_boxes: 384.0
  alpha: 0.25
reference: |
  def reference(queries, weight, bias, classes, num_boxes, alpha):
      logits = F.linear(queries, weight, bias).float()
      targets = F.one_hot(classes, logits.shape[-1] + 1)[..., :-1].to(logits.dtype)
      p = logits.sigmoid()
      missed = 1 - (p * targets + (1 - p) * (1 - targets))
      balance = alpha * targets + (1 - alpha) * (1 - targets)
      loss = balance * missed**2 * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
      return loss.sum() / num_boxes
gradients: [queries, weight, bias]
shapes:
  - {B: 32, Q: 300, D: 256, C: 1203}
