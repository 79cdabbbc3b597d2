#include "check/reference_matmul.h"

namespace plait::reference {

std::vector<double> matmul(size_t rows, const std::vector<double>& a, const std::vector<double>& b,
                           const std::vector<double>& bias) {
  const size_t columns = bias.size();
  const size_t depth = rows == 0 ? 0 : a.size() / rows;
  std::vector<double> c(rows * columns);
  for (size_t i = 0; i < rows; ++i) {
    for (size_t j = 0; j < columns; ++j) c[i * columns + j] = bias[j];
    for (size_t k = 0; k < depth; ++k) {
      for (size_t j = 0; j < columns; ++j)
        c[i * columns + j] += a[i * depth + k] * b[k * columns + j];
    }
  }
  return c;
}

}  // namespace plait::reference
