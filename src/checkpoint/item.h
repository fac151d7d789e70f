#pragma once

// What a front end hands to a save or a load: named JSON values, and the shards that they refer to.

#include "checkpoint/format/tensor_type.h"

#include <shardine/shard.h>

#include <map>
#include <set>
#include <tuple>

namespace shardine::detail {

namespace kinds {
/// Its value is the object of its tensors by name.
inline constexpr const char* kModel = "model";
/// It has an `OptimizerState` and no value. Its first tensors are its parameters.
inline constexpr const char* kOptimizer = "optimizer";
inline constexpr const char* kScaler = "scaler";
inline constexpr const char* kSchedule = "schedule";
/// Anything else that loads its own state. Its type is "Generator" if that is all that it is.
inline constexpr const char* kObject = "object";
/// The user's own. Its tensors are filled in place, as a model's are.
inline constexpr const char* kValue = "value";
/// A rank gets only what the same rank saved.
inline constexpr const char* kRandom = "random";
}  // namespace kinds

/// An optimizer as a front end gives it to a save and gets it from a load. Only optimizer_codec.h
/// knows how it is stored. To describe an optimizer for a load, the group sizes are enough.
struct OptimizerState {
  std::vector<int64_t> group_sizes = {};
  Json options = Json::array();  ///< an object for each group
  Json states = Json::array();   ///< an object for each parameter
  /// By the index of the parameter, the names of its local state. See Note [Local state].
  std::map<size_t, std::set<std::string>> local_names = {};
  /// For a load: the state that is one number, even where its parameter is a scalar too.
  std::set<std::string> scalar_names = {};
  /// The state that each rank has in full, whatever its shape.
  std::set<std::string> replicated_names = {};
  /// From a load: whether each parameter has the dtype that it was saved with.
  std::vector<bool> has_saved_dtype = {};
};

struct Item {
  std::string name;
  std::string kind;
  std::string type = {};
  Json value = {};  ///< see Note [Values]
  std::vector<Shard> tensors = {};
  std::map<std::string, std::string> attachments = {};
  OptimizerState optimizer = {};

  /// Adds a tensor, and returns what stands for it in the value.
  Json add(Shard tensor);
};

/// Throws `std::invalid_argument` for an empty state, and for names that are empty, reserved or
/// used twice.
void check_names(std::string_view operation, const std::vector<Item>& items);

/// The dtype and the shape of the unsharded tensor.
TensorType full_type(const Shard& shard);

/// Whether it is sharded or replicated over several ranks. Any other tensor is one rank's own.
inline bool is_distributed(const Shard& shard) { return shard.group().size() > 1; }
/// A sharded weight has, even on a pipeline stage of one rank. A buffer has not.
bool has_own_group(const Shard& shard);

/// The rank, in `group`, of the first rank that holds this copy. See Note [Copies].
int owner_of(const Shard& shard, const Group& group);

/// Throws a `Fault` unless the tensor's values are what its own memory holds.
void check_plain(const std::string& key, const at::Tensor& tensor);
/// Throws a `Fault` unless `group` can save and load the tensor.
void check_storable(const std::string& key, const Shard& shard, const Group& group);
/// The same, and it must have values.
void check_savable(const std::string& key, const Shard& shard, const Group& group);

/// Equal for tied tensors, even if they are empty or on the meta device.
using Identity = std::tuple<const void*, int64_t, std::vector<int64_t>, std::vector<int64_t>,
                            c10::ScalarType, bool, bool>;
Identity identity_of(const Shard& shard);

/// Tells apart paths that read alike, such as those of {"a.b": x} and {"a": {"b": y}}.
class UniqueNames {
 public:
  std::string operator()(const std::string& name);

 private:
  /// With the last number that each has been given.
  std::map<std::string, int64_t> taken_;
};

/// The bytes of a tensor in row-major order, in host memory. It copies only if it must.
at::Tensor plain_on_host(const at::Tensor& tensor);
std::string_view bytes_in(const at::Tensor& plain);

}  // namespace shardine::detail
