#pragma once

#include "checkpoint/item.h"
#include "checkpoint/reading/source.h"
#include "checkpoint/weights/weights_writer.h"

namespace shardine::detail {

/// The local values of the item's tensor with this index, if they are computed only when their turn
/// comes, as those of a quantized weight are. Every rank that has the tensor calls it, so it may
/// all-gather.
using LateValues = std::function<std::optional<at::Tensor>(size_t index)>;

struct ExportForm {
  int64_t max_file_bytes;
  std::string stem = {};                      ///< see `WeightsWriter`
  std::optional<c10::ScalarType> dtype = {};  ///< of the floating-point tensors
};

/// Collective: rank 0 writes a model's tensors as they arrive, one at a time. A tie goes under its
/// first name alone.
void export_item(const Group& group, const Path& folder, const std::function<Item()>& model,
                 const ExportForm& form, const LateValues& late_values = {});

/// The same from a checkpoint, in one process. `name` may be empty if it holds one model. It throws
/// `Fault`s.
void export_stored(const Path& checkpoint, const std::string& name, const Path& folder,
                   int64_t max_file_bytes, const OnBytes& progress);

}  // namespace shardine::detail
