def kernel(student, w_student, teacher, w_teacher):
    with gemm(student @ w_student.T, teacher @ w_teacher.T) as (q, p):
        lse_q, lse_p = row_logsumexp(q), row_logsumexp(p)
        gap = row_expectation(p, p - q)
    return gap + (lse_q - lse_p)
