// Matmul as a plain float64 loop.
#pragma once

#include <cstddef>
#include <vector>

namespace plait::reference {

// Row-major: a is [rows, K], b is [K, N], and the result is [rows, N]. `bias` gives N.
std::vector<double> matmul(size_t rows, const std::vector<double>& a, const std::vector<double>& b,
                           const std::vector<double>& bias);

}  // namespace plait::reference
