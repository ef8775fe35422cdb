name: deepseek_router
about: >-
  A sigmoid router that keeps each token's 4 best groups of experts, out of 8, and picks 8 experts in them. A bias steers
  the choice but not the weights. After transformers, models/deepseek_v3/modeling_deepseek_v3.py, DeepseekV3TopkRouter.
  Sizes of DeepSeek-V3.
inputs:
  hidden: bf16[M, D]
  weight: {type: "bf16[E, D]", values: weight}
  correction: {type: "fp32[E]", values: {mean: 0, std: 0.05}}
  groups: 8
  top_groups: 4
  top_k: 8
  scaling: 2.5
fixed: [E]
reference: |
  def reference(hidden, weight, correction, groups, top_groups, top_k, scaling):
      scores = F.linear(hidden.float(), weight.float()).sigmoid()
      biased = (scores + correction).unflatten(-1, (groups, -1))
      group_scores = biased.topk(2, dim=-1).values.sum(dim=-1)
      best_groups = group_scores.topk(top_groups, dim=-1).indices
      allowed = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best_groups, True)
      chosen = biased.masked_fill(~allowed.unsqueeze(-1), -math.inf).flatten(1).topk(top_k, dim=-1).indices
      weights = scores.gather(1, chosen)
      return scaling * weights / (weights.sum(dim=-1, keepdim=True) + 1e-20), chosen
shapes:
  - {M: 8192, D: 7168, E: 256}
