name: dpo_loss
about: >-
  DPO's sigmoid loss and its rewards, from the last hidden states of P chosen and then P rejected answers.
  After TRL, trl/trainer/dpo_trainer.py, DPOTrainer._compute_loss. Sizes of Llama 3.2 1B.
inputs:
  hidden: bf16[2*P, T, D]
  lm_head: {type: "bf16[V, D]", values: weight}
  labels: {type: "int64[2*P, T]", values: {below: V, ignore: -100}}
  ref_chosen: fp32[P]
  ref_rejected: fp32[P]
  beta: 0.1
prepare: |
  def prepare(hidden, lm_head, labels):
      logits = hidden.float() @ lm_head.float().T
      logps = -F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)
      chosen, rejected = (logps + 10 * torch.randn_like(logps)).chunk(2)
      return {"ref_chosen": chosen, "ref_rejected": rejected}
reference: |
  def reference(hidden, lm_head, labels, ref_chosen, ref_rejected, beta):
      logits = F.linear(hidden, lm_head).float()
      answer = labels != -100
      picked = logits.log_softmax(-1).gather(-1, labels.masked_fill(~answer, 0).unsqueeze(-1)).squeeze(-1)
      chosen, rejected = (picked * answer).sum(dim=1).chunk(2)
      chosen_rewards = beta * (chosen - ref_chosen)
      rejected_rewards = beta * (rejected - ref_rejected)
      loss = -F.logsigmoid(chosen_rewards - rejected_rewards).mean()
      return loss, chosen_rewards, rejected_rewards
shapes:
  - {P: 4, T: 1024, D: 2048, V: 128256}
