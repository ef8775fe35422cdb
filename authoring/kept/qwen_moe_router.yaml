name: qwen_moe_router
about: >-
  A softmax router that picks 8 experts for each token and renormalizes their weights, and its load-balancing loss.
  After transformers, models/qwen3_moe/modeling_qwen3_moe.py, Qwen3MoeTopKRouter and load_balancing_loss_func.
  Sizes of Qwen3-30B-A3B.
inputs:
  hidden: bf16[M, D]
  weight: {type: "bf16[E, D]", values: weight}
  top_k: 8
fixed: [E]
reference: |
  def reference(hidden, weight, top_k):
      experts = weight.shape[0]
      probs = F.softmax(F.linear(hidden, weight).float(), dim=-1)
      top, chosen = probs.topk(top_k, dim=-1)
      top = top / top.sum(dim=-1, keepdim=True)
      load = F.one_hot(chosen, experts).sum(dim=1).float().mean(dim=0)
      return top.to(hidden.dtype), chosen, experts * (load * probs.mean(dim=0)).sum()
shapes:
  - {M: 16384, D: 2048, E: 128}
