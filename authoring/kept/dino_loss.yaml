name: dino_loss
about: >-
  DINO's prototype layer and self-distillation loss on two views of B images, and the teacher's new center.
  After facebookresearch/dino, vision_transformer.py, DINOHead.forward, and main_dino.py, DINOLoss. Sizes of its default head.
inputs:
  student: bf16[2*B, D]
  student_prototypes: {type: "bf16[K, D]", values: weight}
  teacher: bf16[2*B, D]
  teacher_prototypes: {type: "bf16[K, D]", values: weight}
  center: {type: "fp32[K]", values: {mean: 0, std: 0.02}}
  student_temp: 0.1
  teacher_temp: 0.04
  momentum: 0.9
reference: |
  def reference(student, student_prototypes, teacher, teacher_prototypes, center, student_temp, teacher_temp, momentum):
      student_out = F.linear(F.normalize(student, dim=-1), student_prototypes).float()
      teacher_out = F.linear(F.normalize(teacher, dim=-1), teacher_prototypes).float()
      log_q1, log_q2 = F.log_softmax(student_out / student_temp, dim=-1).chunk(2)
      p1, p2 = F.softmax((teacher_out - center) / teacher_temp, dim=-1).chunk(2)
      loss = -((p1 * log_q2).sum(-1).mean() + (p2 * log_q1).sum(-1).mean()) / 2
      return loss, momentum * center + (1 - momentum) * teacher_out.mean(0)
shapes:
  - {B: 256, D: 256, K: 65536}
