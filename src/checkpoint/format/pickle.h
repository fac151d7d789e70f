#pragma once

// The pickle inside a file of `torch.save`. LibTorch's own unpickler cannot read a state dict: it
// turns an OrderedDict into None, and takes the state of one for a call. This reads data alone, and
// calls nothing that the file names.

#include "checkpoint/format/archive.h"

#include <map>

namespace shardine::detail {

inline constexpr int64_t kLongestPickle = 200'000'000;
inline constexpr size_t kMostPickledObjects = 20'000'000;

struct PickledTensor {
  std::string record;
  StoredView view;
};

/// The tensors of a state dict, by key. Of a dict that holds one state dict, such as
/// `{"model": ..., "step": ...}`, they are that one's. With several, a key starts with that of its
/// dict. Throws a `Fault`, which names any class or function that is not one of plain tensors.
std::map<std::string, PickledTensor> parse_state_dict(std::string_view pickle);

}  // namespace shardine::detail
