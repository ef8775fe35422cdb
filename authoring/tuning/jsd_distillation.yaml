name: jsd_distillation
about: >-
  The generalized Jensen-Shannon divergence between a student's and a teacher's next tokens, averaged over the answer.
  After TRL, trl/experimental/gkd/gkd_trainer.py, GKDTrainer.generalized_jsd_loss. Sizes of Qwen2.5-0.5B and 1.5B.
inputs:
  student: bf16[M, Ds]
  student_head: {type: "bf16[V, Ds]", values: weight}
  teacher: bf16[M, Dt]
  teacher_head: {type: "bf16[V, Dt]", values: weight}
  labels: {type: "int64[M]", values: {below: V, ignore: -100}}
  beta: 0.5
  temperature: 0.9
reference: |
  def reference(student, student_head, teacher, teacher_head, labels, beta, temperature):
      assert 0 < beta < 1
      log_q = F.log_softmax(F.linear(student, student_head).float() / temperature, dim=-1)
      log_p = F.log_softmax(F.linear(teacher, teacher_head).float() / temperature, dim=-1)
      log_mix = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
      from_teacher = F.kl_div(log_mix, log_p, reduction="none", log_target=True).sum(-1)
      from_student = F.kl_div(log_mix, log_q, reduction="none", log_target=True).sum(-1)
      answer = labels != -100
      return ((beta * from_teacher + (1 - beta) * from_student) * answer).sum() / answer.sum().clamp(min=1)
shapes:
  - {M: 2048, Ds: 896, Dt: 1536, V: 151936}
