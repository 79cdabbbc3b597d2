#include "check/reference_mhc.h"

#include <algorithm>
#include <cmath>

namespace plait::reference {
namespace {

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

double rms(const Values& values, double eps) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()) + eps);
}

// Divides each row (steps n, 1) or each column (steps 1, n) by its sum plus eps.
void normalise_lines(Values& matrix, size_t n, size_t line_step, size_t entry_step, double eps) {
  for (size_t line = 0; line < n; ++line) {
    double sum = eps;
    for (size_t k = 0; k < n; ++k) sum += matrix[line * line_step + k * entry_step];
    for (size_t k = 0; k < n; ++k) matrix[line * line_step + k * entry_step] /= sum;
  }
}

}  // namespace

Values sinkhorn(const Values& logits, size_t n, const plait_variant& variant) {
  Values comb(n * n);
  for (size_t i = 0; i < n; ++i) {
    Values row(n);
    for (size_t j = 0; j < n; ++j) {
      row[j] = logits[variant.comb == PLAIT_COMB_SINKHORN_TRANSPOSED ? j * n + i : i * n + j];
    }
    const double limit = variant.comb_limit == 0 ? INFINITY : variant.comb_limit;
    for (double& logit : row) logit = std::clamp(logit, -limit, limit);
    const double largest = std::ranges::max(row);
    for (size_t j = 0; j < n; ++j) comb[i * n + j] = std::exp(row[j] - largest);
  }
  normalise_lines(comb, n, n, 1, 0);
  for (double& entry : comb) entry += variant.eps;
  normalise_lines(comb, n, 1, n, variant.eps);
  for (int64_t iteration = 1; iteration < variant.iterations; ++iteration) {
    normalise_lines(comb, n, n, 1, variant.eps);
    normalise_lines(comb, n, 1, n, variant.eps);
  }
  for (size_t i = 0; i < n && variant.comb == PLAIT_COMB_SINKHORN_BY_TARGET; ++i) {
    for (size_t j = 0; j < i; ++j) std::swap(comb[i * n + j], comb[j * n + i]);
  }
  return comb;
}

Weights weights(const Values& x, size_t n, const Values& fn, const Values& scale,
                const Values& base, const plait_variant& variant) {
  const double divisor =
      variant.rms_eps_is_outside != 0 ? rms(x, 0) + variant.rms_eps : rms(x, variant.rms_eps);
  Weights result;
  for (size_t row = 0; row < base.size(); ++row) {
    double m = 0;
    for (size_t k = 0; k < x.size(); ++k) m += fn[row * x.size() + k] * x[k];
    m /= divisor;
    if (row < n) {
      result.pre.push_back(sigmoid(m * scale[0] + base[row]) +
                           (variant.pre_omits_eps != 0 ? 0 : variant.eps));
    } else if (row < 2 * n) {
      result.post.push_back(variant.post_gain * sigmoid(m * scale[1] + base[row]) +
                            variant.post_eps);
    } else {
      result.comb.push_back(m * scale[2] + base[row]);
    }
  }
  if (!result.comb.empty()) result.comb = sinkhorn(result.comb, n, variant);
  return result;
}

Values mix(const Values& x, const Values& pre) {
  Values u(x.size() / pre.size());
  for (size_t i = 0; i < pre.size(); ++i) {
    for (size_t d = 0; d < u.size(); ++d) u[d] += pre[i] * x[i * u.size() + d];
  }
  return u;
}

Values post(const Values& y, const Values& x, const Values& post, const Values& comb) {
  const size_t n = post.size();
  const size_t width = y.size();
  Values out(n * width);
  for (size_t j = 0; j < n; ++j) {
    for (size_t d = 0; d < width; ++d) {
      double sum = post[j] * y[d];
      if (comb.empty()) sum += x[j * width + d];
      for (size_t i = 0; i < n && !comb.empty(); ++i) sum += comb[i * n + j] * x[i * width + d];
      out[j * width + d] = sum;
    }
  }
  return out;
}

Values normalise(const Values& u, const Values& weight, double eps) {
  const double divisor = rms(u, eps);
  Values result(u.size());
  for (size_t d = 0; d < u.size(); ++d) result[d] = u[d] / divisor * weight[d];
  return result;
}

}  // namespace plait::reference
