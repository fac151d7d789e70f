#pragma once

// What a front end, C++ or Python, finds in a model that it is about to shard.

#include "comm/communicator.h"
#include "engine/policy.h"

#include <shardine/group.h>

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

namespace shardine::detail {

/// Where ranks wait while they shard a model.
const Site& sharding_site();

[[noreturn]] void refuse_recompute_without_units();

/// Whether it is on the CPU, or where `.cuda()` puts it before a device is chosen. From there,
/// sharding moves it.
bool is_on_default_device(const at::Tensor& tensor, at::Device computing);

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// Where the values of a dense tensor are, or were before it was sharded. It keeps no memory alive.
class Origin {
 public:
  explicit Origin(const at::Tensor& tensor);

  /// Null for a tensor that has no values.
  [[nodiscard]] const void* address() const { return address_; }
  /// Equal addresses do not settle this, since freed memory is given out again.
  [[nodiscard]] bool is_same_memory(const Origin& other) const;

 private:
  const void* address_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
};

/// One name of a parameter. A tied parameter has several, with the same tensor.
struct ParameterOutline {
  /// How an earlier call has sharded it.
  struct Earlier {
    Policy policy;
    std::optional<Origin> origin;
  };

  std::string name;
  at::Tensor tensor;
  Policy policy;
  std::optional<Earlier> earlier = {};
};

struct ModelOutline {
  Group group;
  /// Of the outermost unit.
  Policy policy;
  std::vector<ParameterOutline> parameters;
  std::vector<NamedTensor> buffers;
};

/// Collective, and changes nothing. Throws on all ranks if any cannot shard its model, or if they
/// differ in options, names, shapes or dtypes. Returns whether any rank has a tensor on the meta
/// device.
bool check_model(const ModelOutline& model);

}  // namespace shardine::detail
