// The two ends of a model: the embedding, from tokens, and the head, to logits. Each rank has the
// rows of a part of the vocabulary.
#pragma once

#include "runtime/layers/linear.h"

namespace plait::runtime {

class Vocabulary {
 public:
  // A config that ties the two needs only one of them, and then they share their memory.
  Vocabulary(const Loader& loader, const std::string& embedding, const std::string& head);

  [[nodiscard]] Output embed(const Pass& pass) const;
  void find_logits(const Pass& pass, const RowList& x, int64_t rows, const RowList& logits) const {
    head_.run(pass, x, rows, logits);
  }

 private:
  GatheredLinear head_;
  Range own_;
  const Matrix* embedding_;
};

}  // namespace plait::runtime
