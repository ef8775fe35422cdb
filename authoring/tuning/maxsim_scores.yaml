name: maxsim_scores
about: >-
  Late-interaction scores of every query against every page: each query token's best match on the page, summed.
  After transformers, models/colpali/processing_colpali.py, ColPaliProcessor.score_retrieval. Sizes of ColPali.
inputs:
  queries: bf16[Q, N, D]
  pages: bf16[P, S, D]
prepare: |
  def prepare(queries, pages):
      return {"queries": F.normalize(queries.float(), dim=-1), "pages": F.normalize(pages.float(), dim=-1)}
reference: |
  def reference(queries, pages):
      similarities = torch.einsum("qnd,psd->qpns", queries, pages)
      return similarities.max(dim=3).values.sum(dim=2)
shapes:
  - {Q: 128, N: 32, P: 128, S: 1030, D: 128}
