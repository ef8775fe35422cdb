def kernel(student, student_head, teacher, teacher_head, labels, beta, temperature):
    with gemm(student @ student_head.T, teacher @ teacher_head.T) as (s, t):
        student_logits = store(s)
        teacher_logits = store(t)
        student_lse = row_logsumexp(cast(s, bf16) / temperature)
        teacher_lse = row_logsumexp(cast(t, bf16) / temperature)
    with tiles(student_logits, teacher_logits) as (s, t):
        log_q = s / temperature - per_row(student_lse)
        log_p = t / temperature - per_row(teacher_lse)
        p = beta * exp(log_p)
        q = (1 - beta) * exp(log_q)
        log_mix = log(maximum(p + q, 1e-37))
        divergence = row_sum(p * (log_p - log_mix) + q * (log_q - log_mix))
    answer = labels != -100
    return sum(divergence * answer) / maximum(sum(answer), 1)
