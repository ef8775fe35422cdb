name: gemm_kl
about: A student's and a teacher's logits, then each row's KL divergence of the student from the teacher.
inputs:
  student: bf16[M, K]
  w_student: {type: "bf16[V, K]", values: weight}
  teacher: bf16[M, D]
  w_teacher: {type: "bf16[V, D]", values: weight}
reference: |
  def reference(student, w_student, teacher, w_teacher):
      log_q = (student @ w_student.T).float().log_softmax(-1)
      log_p = (teacher @ w_teacher.T).float().log_softmax(-1)
      return (log_p.exp() * (log_p - log_q)).sum(-1)
shapes:
  - {M: 16384, V: 32768, K: 1024, D: 2048}
