# Operators with several programs each: the choices that an author has. The first size of a shape counts tokens.
norm_then_product:
  inputs: {x: "bf16[M, K]", gain: "bf16[K]", w: {type: "bf16[N, K]", values: weight}}
  shape: {M: 1, K: 2048, N: 4096}
  programs:
    normed: |
      def kernel(x, gain, w):
          with tiles(x) as t:
              square = row_mean(t * t)
          with tiles(x) as u:
              normed = store(u * per_row(rsqrt(square + 1e-6)) * per_column(gain))
          with gemm(normed, w.T) as acc:
              out = store(acc)
          return out
    deferred: |
      def kernel(x, gain, w):
          with tiles(x) as t:
              square = row_mean(t * t)
              scaled = store(t * per_column(gain))
          with gemm(scaled, w.T) as acc:
              out = store(acc * per_row(rsqrt(square + 1e-6)))
          return out
    folded: |
      def kernel(x, gain, w):
          with tiles(x) as t:
              square = row_mean(t * t)
          with tiles(w) as u:
              folded = store(u * per_column(gain))
          with gemm(x, folded.T) as acc:
              out = store(acc * per_row(rsqrt(square + 1e-6)))
          return out
softmax:
  inputs: {x: "bf16[M, K]", w: {type: "bf16[N, K]", values: weight}}
  shape: {M: 1, K: 1024, N: 8192}
  programs:
    stored: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              logits = store(acc, fp32)
              lse = row_logsumexp(acc)
          with tiles(logits) as t:
              out = store(exp(t - per_row(lse)), bf16)
          return out
    recomputed: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              lse = row_logsumexp(acc)
          with gemm(x, w.T) as again:
              out = store(exp(again - per_row(lse)))
          return out
odd_vocabulary:
  inputs: {d: "bf16[M, V]", w: {type: "bf16[V, K]", values: weight}}
  shape: {M: 1, K: 768, V: 30522}
  programs:
    backward: |
      def kernel(d, w):
          with gemm(d, w) as acc:
              out = store(acc)
          return out
odd_sizes:
  inputs: {x: "bf16[M, K]", w: {type: "bf16[N, K]", values: weight}, bias: "bf16[N]"}
  shape: {M: 1, K: 1100, N: 3001}
  programs:
    fused: |
      def kernel(x, w, bias):
          with gemm(x, w.T) as acc:
              out = store(relu(acc + per_column(bias)))
          return out
    unfused: |
      def kernel(x, w, bias):
          with gemm(x, w.T) as acc:
              raw = store(acc)
          with tiles(raw) as t:
              out = store(relu(t + per_column(bias)))
          return out
weight_gradient:
  inputs: {d: "bf16[M, N]", x: "bf16[M, K]", gradient: "fp32[N, K]"}
  shape: {M: 1, N: 4096, K: 1024}
  programs:
    in_place: |
      def kernel(d, x, gradient):
          with gemm(d.T, x) as acc:
              accumulate(acc, gradient)
          with tiles(d) as t:
              d_bias = column_sum(t)
          return d_bias
    added_later: |
      def kernel(d, x, gradient):
          with gemm(d.T, x) as acc:
              part = store(acc, fp32)
          with tiles(part) as p:
              accumulate(p, gradient)
          with tiles(d) as t:
              d_bias = column_sum(t)
          return d_bias
low_rank:
  inputs: {x: "bf16[M, K]", down: {type: "bf16[R, K]", values: weight}, up: {type: "bf16[N, R]", values: weight}}
  shape: {M: 1, K: 4096, N: 4096, R: 128}
  programs:
    in_turn: |
      def kernel(x, down, up):
          with gemm(x, down.T) as acc:
              low = store(acc)
          with gemm(low, up.T) as wide:
              out = store(wide)
          return out
    merged: |
      def kernel(x, down, up):
          with gemm(up, down) as acc:
              w = store(acc)
          with gemm(x, w.T) as wide:
              out = store(wide)
          return out
heads:
  inputs: {q: "bf16[H, M, D]", k: "bf16[H, S, D]", v: "bf16[H, S, D]"}
  shape: {M: 1, S: 1024, H: 16, D: 128}
  programs:
    deferred: |
      def kernel(q, k, v):
          with gemm(q, k.mT) as scores:
              e = exp(scores * 0.01)
              weights = store(e)
              total = row_sum(e)
          with gemm(weights, v) as acc:
              out = store(acc * per_row(1 / total))
          return out
    normed: |
      def kernel(q, k, v):
          with gemm(q, k.mT) as scores:
              e = exp(scores * 0.01)
              weights = store(e)
              total = row_sum(e)
          with tiles(weights) as t:
              shares = store(t * per_row(1 / total))
          with gemm(shares, v) as acc:
              out = store(acc)
          return out
merged_heads:
  inputs: {x: "bf16[H, M, D]", w: {type: "bf16[N, H*D]", values: weight}}
  shape: {M: 1, N: 2048, H: 16, D: 128}
  programs:
    copied: |
      def kernel(x, w):
          with gemm(x.transpose(0, 1).reshape(x.shape[1], -1), w.T) as acc:
              out = store(acc)
          return out
wide_heads:
  inputs: {x: "bf16[M, K]", w: {type: "bf16[H*96, K]", values: weight}}
  shape: {M: 1, K: 2048, H: 32}
  programs:
    on_chip: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              out = store(acc * rsqrt(group_mean(acc * acc, 96) + 1e-6))
          return out
    afterwards: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              raw = store(acc)
          with tiles(raw) as t:
              out = store(t * rsqrt(group_mean(t * t, 96) + 1e-6))
          return out
layer_norm:
  inputs: {x: "bf16[M, N]", gain: "bf16[N]", shift: "bf16[N]"}
  shape: {M: 1, N: 4096}
  programs:
    two_passes: |
      def kernel(x, gain, shift):
          with tiles(x) as t:
              centre, spread_out = row_mean(t), row_var(t)
          with tiles(x) as u:
              out = store((u - per_row(centre)) * per_row(rsqrt(spread_out + 1e-5)) * per_column(gain) + per_column(shift))
          return out
    three_passes: |
      def kernel(x, gain, shift):
          with tiles(x) as t:
              centre = row_mean(t)
          with tiles(x) as s:
              centred = store(s - per_row(centre), fp32)
              spread_out = row_mean(square(s - per_row(centre)))
          with tiles(centred) as u:
              out = store(u * per_row(rsqrt(spread_out + 1e-5)) * per_column(gain) + per_column(shift), bf16)
          return out
batch_norm:
  inputs: {x: "fp32[M, N]"}
  shape: {M: 1, N: 2048}
  programs:
    two_passes: |
      def kernel(x):
          with tiles(x) as t:
              centre, spread_out = column_mean(t), column_var(t)
          with tiles(x) as u:
              out = store((u - per_column(centre)) * per_column(rsqrt(spread_out + 1e-5)))
          return out
distances:
  inputs: {x: "fp32[M, K]", y: "fp32[N, K]"}
  shape: {M: 1, N: 2048, K: 256}
  programs:
    fused: |
      def kernel(x, y):
          with tiles(y) as t:
              lengths = row_sum(t * t)
          with gemm(x, y.T) as acc:
              nearest = row_min(per_column(lengths) - 2 * acc)
          return mean(nearest)
    in_bf16: |
      def kernel(x, y):
          with tiles(x) as s:
              short_x = store(s, bf16)
          with tiles(y) as t:
              short_y = store(t, bf16)
              lengths = row_sum(t * t)
          with gemm(short_x, short_y.T) as acc:
              nearest = row_min(per_column(lengths) - 2 * acc)
          return mean(nearest)
three_projections:
  inputs:
    x: bf16[M, K]
    wq: {type: "bf16[N, K]", values: weight}
    wk: {type: "bf16[N, K]", values: weight}
    wv: {type: "bf16[N, K]", values: weight}
  shape: {M: 1, K: 2048, N: 1024}
  programs:
    together: |
      def kernel(x, wq, wk, wv):
          with gemm(x, wq.T, wk.T, wv.T) as (a, b, c):
              q, k, v = store(a), store(b), store(c)
          return q, k, v
    apart: |
      def kernel(x, wq, wk, wv):
          with gemm(x, wq.T) as a:
              q = store(a)
          with gemm(x, wk.T) as b:
              k = store(b)
          with gemm(x, wv.T) as c:
              v = store(c)
          return q, k, v
expert_outputs:
  inputs:
    x: bf16[M, k, K]
    ids: {type: "int32[M, k]", values: {experts: E}}
    weights: fp32[M, k]
    w: {type: "bf16[E, N, K]", values: weight}
    stream: bf16[M, N]
  shape: {M: 1, K: 768, N: 2048, E: 64, k: 6}
  programs:
    fused: |
      def kernel(x, ids, weights, w, stream):
          with gemm(x, w.mT, experts=ids) as acc:
              results = store(acc)
          with combine(results, weights) as mixed:
              out = store(mixed + tile(stream))
          return out
    unfused: |
      def kernel(x, ids, weights, w, stream):
          with gemm(x, w.mT, experts=ids) as acc:
              results = store(acc, fp32)
          with combine(results, weights) as mixed:
              total = store(mixed)
          with tiles(total, stream) as (t, s):
              out = store(t + s, bf16)
          return out
post_norm:
  inputs: {x: "bf16[M, K]", w: {type: "bf16[N, K]", values: weight}, stream: "bf16[M, N]", gain: "bf16[N]"}
  shape: {M: 1, K: 2048, N: 1536}
  programs:
    whole_rows: |
      def kernel(x, w, stream, gain):
          with gemm(x, w.T) as acc:
              h = acc + tile(stream)
              out = store((h - row_mean(h)) * rsqrt(row_var(h) + 1e-5) * per_column(gain))
          return out
    two_blocks: |
      def kernel(x, w, stream, gain):
          with gemm(x, w.T) as acc:
              raw = store(acc)
          with tiles(raw, stream) as (t, s):
              h = t + s
              out = store((h - row_mean(h)) * rsqrt(row_var(h) + 1e-5) * per_column(gain))
          return out
unit_rows:
  inputs: {x: "bf16[M, K]", w: {type: "bf16[N, K]", values: weight}}
  shape: {M: 1, K: 1024, N: 1024}
  programs:
    whole_rows: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              out = store(acc * rsqrt(row_sum(acc * acc)))
          return out
    scaled_later: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              raw = store(acc)
              total = row_sum(acc * acc)
          with tiles(raw) as t:
              out = store(t * per_row(rsqrt(total)))
          return out
router:
  inputs: {x: "bf16[M, K]", w: {type: "bf16[N, K]", values: weight}}
  shape: {M: 1, K: 4096, N: 128}
  programs:
    fused: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              values, indices = row_topk(sigmoid(acc), 8)
          return values, indices
    unfused: |
      def kernel(x, w):
          with gemm(x, w.T) as acc:
              scores = store(sigmoid(acc), fp32)
          with tiles(scores) as t:
              values, indices = row_topk(t, 8)
          return values, indices
nearest_codes:
  inputs: {x: "bf16[M, K]", codes: {type: "bf16[N, K]", values: weight}}
  shape: {M: 1, K: 768, N: 16384}
  programs:
    fused: |
      def kernel(x, codes):
          with gemm(x, codes.T) as acc:
              values, indices = row_topk(acc, 4)
          return values, indices
    unfused: |
      def kernel(x, codes):
          with gemm(x, codes.T) as acc:
              scores = store(acc)
          with tiles(scores) as t:
              values, indices = row_topk(t, 4)
          return values, indices
