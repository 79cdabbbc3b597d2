// What carries a token from sublayer to sublayer: one row to which each adds its output, or several
// streams that mHC mixes. With many tokens, each rank keeps only its own share of them.
#pragma once

#include "runtime/loading/loader.h"
#include "runtime/pass.h"

namespace plait::runtime {

// A count of 0 means a plain residual.
struct Streams {
  int64_t count = 0;
  core::Variant variant{};
};

// How one sublayer, or the head, reads the residual.
struct Connection {
  Norm norm;
  // With streams, mHC's parameters. A head that takes their mean has none.
  const float *fn = nullptr, *scale = nullptr, *base = nullptr;
  int64_t parts = 0;  // how many of pre, post and comb they give
};

// From the tensors whose names are `prefix` and then fn, scale and base.
Connection load_connection(const Loader& loader, const Streams& streams, const std::string& prefix,
                           const Norm& norm, bool is_head = false);

class Residual {
 public:
  Residual(Pass& pass, const Streams& streams, int64_t width, const Output& embedding);

  // Returns the normalised input of every token.
  RowList read(const Connection& connection);
  void add(const Output& output);

 private:
  [[nodiscard]] RowList take(plait_dtype dtype, int64_t rows, int64_t width) const;
  [[nodiscard]] core::View view_of(const RowList& rows, const core::Shape& each) const;
  void mix_streams(const Connection& connection, const RowList& input);

  Pass& pass_;
  const Streams& streams_;
  int64_t width_;
  Range own_;  // tokens
  RowList input_;
  // A plain residual is in fp32, and each sum goes from one of these to the other.
  RowList x_, y_;
  // With streams, x has those, and y the last output, which the next read adds to them first.
  bool has_output_ = false;
  RowList post_, comb_, next_x_, next_post_, next_comb_;
};

}  // namespace plait::runtime
