name: grpo_loss
about: >-
  GRPO's clipped policy loss with its KL penalty, and the mean entropy that the trainer logs, from the last hidden states.
  After TRL, trl/trainer/grpo_trainer.py, GRPOTrainer._compute_loss. Sizes of Qwen2.5-1.5B.
inputs:
  hidden: bf16[B, T, D]
  lm_head: {type: "bf16[V, D]", values: weight}
  tokens: {type: "int64[B, T]", values: {below: V}}
  mask: bool[B, T]
  advantages: fp32[B]
  old_logps: fp32[B, T]
  ref_logps: fp32[B, T]
  temperature: 0.9
  epsilon: 0.2
  beta: 0.04
prepare: |
  def prepare(hidden, lm_head, tokens, temperature):
      logps = ((hidden.float() @ lm_head.float().T) / temperature).log_softmax(-1)
      logps = logps.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
      return {"old_logps": logps + 0.2 * torch.randn_like(logps), "ref_logps": logps + 0.3 * torch.randn_like(logps)}
reference: |
  def reference(hidden, lm_head, tokens, mask, advantages, old_logps, ref_logps, temperature, epsilon, beta):
      all_logps = F.log_softmax(F.linear(hidden, lm_head).float() / temperature, dim=-1)
      logps = all_logps.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
      entropy = -(all_logps.exp() * all_logps).sum(-1)

      ratio = torch.exp(logps - old_logps)
      gain = advantages.unsqueeze(1)
      surrogate = torch.min(ratio * gain, ratio.clamp(1 - epsilon, 1 + epsilon) * gain)
      drift = ref_logps - logps
      per_token = beta * (drift.exp() - drift - 1) - surrogate

      loss = ((per_token * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()
      return loss, (entropy * mask).sum() / mask.sum().clamp(min=1)
shapes:
  - {B: 8, T: 512, D: 1536, V: 151936}
