def kernel(student, w_student, s_bias, teacher, w_teacher, t_bias, larger, difference, labels, live, scale, cap):
    # In one block the two products are summed in one order, so equal heads give equal logits.
    with gemm(student @ w_student.T, teacher @ w_teacher.T, live_rows=live) as (s, t):
        s, t = keep_pair(s + per_column(s_bias), t + per_column(t_bias), larger, difference)
        (q, _), (p, _) = capped(s, scale, cap), capped(t, scale, cap)
        q_top, q_total, student_entropy = row_max(q), row_sumexp(q), row_entropy(q)
        p_top, p_total, teacher_entropy = row_max(p), row_sumexp(p), row_entropy(p)
        shift, growth = row_expectation(p, apart(q, p)), row_expectation(p, expm1(apart(q, p)))
    student_lse, teacher_lse = q_top + log(q_total), p_top + log(p_total)
    # The difference of those two, in two ways. The second keeps its precision however near the heads are. Where they
    # are far apart it overflows, or misses classes that the teacher rules out, and then it disagrees with the first.
    coarse, fine = q_top - p_top + log(q_total / p_total), log1p(growth)
    gap = where(abs(fine - coarse) <= 1e-6 + 2e-7 * abs(p_top), fine, coarse)
    loss = maximum(gap - shift, 0.0)
    return loss, student_lse, teacher_lse, gap, student_entropy, teacher_entropy
