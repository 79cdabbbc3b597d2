// Remembers whole pages of tokens, so that a sequence which starts with the same ones can skip
// them. It changes no bit, because a row of the cache depends only on the tokens up to its own.
//
// The prefixes form a tree with a page at each node. A node holds that page's lasting block. To go
// on from a node also takes the blocks that reach only so far back, such as those of a window.
// Those can be far larger, so a node may lose them and stay as a link to its descendants.
#pragma once

#include <list>
#include <map>
#include <span>

#include "runtime/engine/blocks.h"

namespace plait::runtime {

class PrefixCache {
 public:
  class Node;

  // Where a sequence stands in the cache.
  struct Place {
    int64_t position = 0;            // how many of its tokens are there
    std::vector<HeldBlocks> blocks;  // for each pool
    std::shared_ptr<Node> prefix;    // its last whole page
  };

  explicit PrefixCache(const CacheLayout& layout) : layout_(layout) {}

  // Moves `place` to the end of the longest prefix of `tokens` that is remembered, if that is
  // ahead.
  void skip_ahead(std::span<const int32_t> tokens, Place& place);
  // Adds the pages that `place` has completed since the last call. It must still hold their blocks.
  void remember(std::span<const int32_t> tokens, Place& place);
  // Lets go of the prefix that has gone unused for longest. Returns false if there is none.
  bool forget_oldest();

 private:
  using Key = std::pair<const Node*, std::vector<int32_t>>;  // the parent, and the page's tokens
  using Index = std::map<Key, std::weak_ptr<Node>>;
  using Queue = std::list<std::shared_ptr<Node>>;

  [[nodiscard]] Key key_of(const Node* parent, std::span<const int32_t> tokens) const;
  void touch(const std::shared_ptr<Node>& node);

  const CacheLayout& layout_;
  Index index_;
  Queue
      by_age_;  // the nodes that can be gone on from. Any other lives only through its descendants
};

}  // namespace plait::runtime
