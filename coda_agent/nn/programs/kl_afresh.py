def kernel(
    student, w_student, s_bias, teacher, w_teacher, t_bias, d_logits, labels, statistics, upstream, live, scale, cap
):
    with gemm(student @ w_student.T, teacher @ w_teacher.T, live_rows=live) as (s, t):
        s, t = s + per_column(s_bias), t + per_column(t_bias)
        store(kl_gradient(s, t, statistics, upstream, scale, cap), into=d_logits)
    return d_logits
