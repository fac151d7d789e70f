#pragma once

// Note [Buckets]
// A bucket is a matrix with one row for each rank of a shard group. A row has that rank's shard of
// each parameter, padded to the size of the largest. A unit is one bucket for each dtype.
//
// A bucket of one parameter has the bytes of the full tensor, and so needs no copy in or out. Under
// `ordered` on the CPU a collective costs only one message to each rank, so there a large parameter
// is a bucket by itself.

#include "comm/collectives.h"
#include "engine/parameter/parameter.h"

#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

namespace shardine::detail {

/// Copying this much into a bucket and out again takes as long as one more message.
constexpr int64_t kSmallestRowAlone = 256 << 10;

struct Bucket {
  /// What its parameters have in common.
  struct Kind {
    /// Of its elements, which a parameter's own may be made of: complex numbers travel as real.
    at::ScalarType dtype;
    at::Device device;
    RankMesh mesh;
    std::shared_ptr<const CustomCollectives> custom = {};
    // For gradients.
    double scale = 1;
    bool defers_all_reduce = false;

    bool operator==(const Kind&) const = default;
  };
  struct Slot {
    std::weak_ptr<Parameter> parameter;
    size_t index;    ///< in the list that the bucket was made from
    Range elements;  ///< in each row, with the padding
  };
  /// How one parameter travels. `element_size` is its own, in that form.
  struct Item {
    Kind kind;
    size_t element_size;
  };

  Kind kind;
  std::shared_ptr<Collectives> shard_group;
  std::vector<Slot> slots = {};
  int64_t row_size = 0;

  [[nodiscard]] int64_t numel() const { return row_size * shard_group->size(); }
};

/// Sorts the parameters of one unit into buckets. Collective, if their groups are new.
std::vector<Bucket> buckets_of(Communicator& communicator, const Site& site,
                               std::span<const std::shared_ptr<Parameter>> parameters,
                               c10::function_ref<Bucket::Item(const Parameter&)> item_of);

}  // namespace shardine::detail
