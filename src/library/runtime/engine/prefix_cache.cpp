#include "runtime/engine/prefix_cache.h"

#include <optional>

namespace plait::runtime {

class PrefixCache::Node {
 public:
  Node(Index& all, std::shared_ptr<Node> above, int64_t page_tokens)
      : parent(std::move(above)),
        end(end_of(parent.get()) + page_tokens),
        index(all),
        entry(all.end()) {}
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() {
    if (entry != index.end()) index.erase(entry);
    // One by one, as a long chain of destructors would overflow the stack.
    while (parent.use_count() == 1) parent = std::shared_ptr(std::move(parent->parent));
  }

  static int64_t end_of(const Node* node) { return node == nullptr ? 0 : node->end; }

  std::shared_ptr<Node> parent;
  int64_t end;  // the position after its last token
  Block lasting;
  std::vector<HeldBlocks> recent;  // for each pool
  std::optional<Queue::iterator> age;
  Index& index;
  Index::iterator entry;
};

PrefixCache::Key PrefixCache::key_of(const Node* parent, std::span<const int32_t> tokens) const {
  const auto page = tokens.subspan(Node::end_of(parent), layout_.page_tokens);
  return {parent, {page.begin(), page.end()}};
}

void PrefixCache::touch(const std::shared_ptr<Node>& node) {
  if (node->age) return by_age_.splice(by_age_.end(), by_age_, *node->age);
  node->age = by_age_.insert(by_age_.end(), node);
}

void PrefixCache::skip_ahead(std::span<const int32_t> tokens, Place& place) {
  std::shared_ptr<Node> best;
  for (const Node* last = place.prefix.get();
       Node::end_of(last) + layout_.page_tokens <= std::ssize(tokens);) {
    const auto found = index_.find(key_of(last, tokens));
    if (found == index_.end()) break;
    const std::shared_ptr<Node> node = found->second.lock();
    if (node->age) touch(best = node);
    last = node.get();
  }
  if (!best) return;
  std::vector<HeldBlocks> blocks = best->recent;
  for (size_t pool = 0; pool < blocks.size(); ++pool) {
    if (layout_.pools()[pool].reach != kForever) continue;
    for (const Node* node = best.get(); node != nullptr; node = node->parent.get())
      blocks[pool].blocks.push_front(node->lasting);
  }
  place = {best->end, std::move(blocks), best};
}

void PrefixCache::remember(std::span<const int32_t> tokens, Place& place) {
  const std::vector<Pool>& pools = layout_.pools();
  while (Node::end_of(place.prefix.get()) + layout_.page_tokens <= place.position) {
    Key key = key_of(place.prefix.get(), tokens);
    const auto found = index_.find(key);
    const auto node = found != index_.end()
                          ? found->second.lock()
                          : std::make_shared<Node>(index_, place.prefix, layout_.page_tokens);
    if (found == index_.end()) node->entry = index_.emplace(std::move(key), node).first;
    std::vector<HeldBlocks> recent(pools.size());
    for (size_t pool = 0; pool < pools.size(); ++pool) {
      HeldBlocks& held = place.blocks[pool];
      if (pools[pool].reach != kForever) {
        recent[pool] = held.some(pools[pool].blocks_for({node->end, node->end}));
        continue;
      }
      // Another sequence may have computed this page too. The bits are the same, so one copy goes.
      Block& own = held.blocks[node->end / layout_.page_tokens - 1];
      node->lasting ? own = node->lasting : node->lasting = own;
    }
    if (!node->age) node->recent = std::move(recent);
    touch(node);
    place.prefix = node;
  }
}

bool PrefixCache::forget_oldest() {
  if (by_age_.empty()) return false;
  by_age_.front()->recent = {};
  by_age_.front()->age.reset();
  by_age_.pop_front();
  return true;
}

}  // namespace plait::runtime
