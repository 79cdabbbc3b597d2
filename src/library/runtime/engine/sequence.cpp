#include "runtime/engine/sequence.h"

#include "core/error.h"

namespace plait::runtime {

using core::require;

Sequence::Sequence(const plait_request& request, int64_t vocabulary, int64_t context)
    : prompt_tokens(request.prompt_tokens),
      sampler(request.sampling, vocabulary),
      scores_prompt(request.scores_prompt != 0),
      speculates(request.speculates != 0),
      alternatives(core::min(request.alternatives, vocabulary)),
      logits(request.logits) {
  require(prompt_tokens > 0 && request.prompt != nullptr,
          "the prompt is empty; expected at least one token");
  require(request.max_tokens >= 0, "max_tokens is ", request.max_tokens, "; expected 0 or more");
  const bool generates = request.max_tokens > 0;
  require(prompt_tokens <= context - (generates ? 1 : 0), "the prompt has ", prompt_tokens,
          " tokens, but the model's context is ", context,
          generates ? ", with what it generates" : "");
  require(request.alternatives >= 0 && request.alternatives <= PLAIT_MAX_ALTERNATIVES,
          "alternatives is ", request.alternatives, "; expected 0 to ", PLAIT_MAX_ALTERNATIVES);
  require(request.stop_count >= 0 && request.stop_count <= PLAIT_MAX_VOCABULARY &&
              (request.stop_count == 0 || request.stop_tokens != nullptr),
          "stop_count is ", request.stop_count, "; expected 0 to ", PLAIT_MAX_VOCABULARY,
          ", and as many stop_tokens");
  tokens.assign(request.prompt, request.prompt + prompt_tokens);
  for (int64_t index = 0; index < prompt_tokens; ++index) {
    require(tokens[index] >= 0 && tokens[index] < vocabulary, "the prompt has token ",
            tokens[index], " at index ", index, "; expected 0 to ", vocabulary - 1);
  }
  stop_tokens.assign(request.stop_tokens, request.stop_tokens + request.stop_count);
  std::ranges::sort(stop_tokens);
  most_tokens = prompt_tokens + core::min(request.max_tokens, context - prompt_tokens);
  first_wanted = scores_prompt || logits != nullptr ? 0 : prompt_tokens - 1;
}

}  // namespace plait::runtime
