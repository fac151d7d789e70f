#pragma once

#include <cstdint>
#include <string>

namespace shardine::detail {

/// What a rank is doing when it waits for others.
struct Site {
  /// What the call has to do with training. See `StepCount` and `LostBatch`.
  enum class Kind : uint8_t {
    kWeights,      ///< it reads a model's weights, as a save does
    kForward,      ///< an outermost forward
    kGradients,    ///< a backward, or a norm of gradients: the middle of a batch
    kIndependent,  ///< it reads no trained weights: a barrier, sharding, a load
    kOffer,        ///< see Note [Offers]
  };

  std::string operation;  ///< one word, such as "forward"
  std::string topic;      ///< what all ranks must agree on: "the forward of unit 'Gpt'"
  /// Where in it this rank is, if that may differ: "at unit 'blocks.3'".
  std::string position = {};
  Kind kind = Kind::kWeights;
  /// For a call that a user may expect to be local: sentences that say why it is not.
  const char* why_collective = "";

  [[nodiscard]] std::string text() const {
    return position.empty() ? topic : topic + ", " + position;
  }
};

}  // namespace shardine::detail
