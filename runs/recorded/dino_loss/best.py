def unit(x):
    return x * (1 / maximum(sqrt(row_sum(x * x)), 1e-12))

def kernel(student, student_prototypes, teacher, teacher_prototypes, center, student_temp, teacher_temp, momentum):
    B = student.shape[0] // 2
    D = student.shape[1]
    sn = empty(2 * B, D, dtype=student.dtype)
    tn = empty(2 * B, D, dtype=teacher.dtype)
    with tiles(student[:B], student[B:], teacher[:B], teacher[B:]) as (s1, s2, t1, t2):
        store(unit(s2) * (1 / student_temp), into=sn[:B])
        store(unit(s1) * (1 / student_temp), into=sn[B:])
        store(unit(t1), into=tn[:B])
        store(unit(t2), into=tn[B:])
    with gemm(sn @ student_prototypes.T, tn @ teacher_prototypes.T) as (s, t):
        lse = row_logsumexp(s)
        e = row_expectation((t - per_column(center)) * (1 / teacher_temp), s)
        m = column_mean(t)
    return mean(lse - e), momentum * center + (1 - momentum) * m
