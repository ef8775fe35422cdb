name: temperature_sampling
about: >-
  Each request's next token: greedy at a temperature of 0, and otherwise drawn by dividing the probabilities by exponential
  noise. After vLLM, vllm/v1/sample/sampler.py, Sampler.apply_temperature and Sampler.sample. Sizes of Llama 3.1 8B.
inputs:
  hidden: bf16[B, D]
  lm_head: {type: "bf16[V, D]", values: weight}
  temperature: {type: "fp32[B]", values: positive}
  noise: {type: "fp32[B, V]", values: positive}
prepare: |
  def prepare(temperature, noise):
      greedy = torch.rand_like(temperature) < 0.25
      return {"temperature": temperature.masked_fill(greedy, 0), "noise": torch.empty_like(noise).exponential_()}
reference: |
  def reference(hidden, lm_head, temperature, noise):
      greedy = temperature < 1e-5
      logits = F.linear(hidden, lm_head).float()
      probs = F.softmax(logits / torch.where(greedy, 1.0, temperature).unsqueeze(1), dim=-1)
      return torch.where(greedy, probs.argmax(dim=-1), (probs / noise).argmax(dim=-1)).to(torch.int32)
shapes:
  - {B: 256, D: 4096, V: 128256}
