#include "checkpoint/item.h"

#include "checkpoint/format/values.h"
#include "comm/communicator.h"
#include "comm/exchanges.h"
#include "compat/storage.h"
#include "compat/tensor.h"

#include <algorithm>

namespace shardine::detail {
namespace {

std::vector<int> job_ranks_of(const Group& group) {
  std::vector<int> ranks(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    ranks[rank] = group.communicator().job_rank(rank);
  }
  return ranks;
}

bool is_within(const Group& some, const Group& all) {
  std::vector<int> part = job_ranks_of(some);
  std::vector<int> whole = job_ranks_of(all);
  std::ranges::sort(part);
  std::ranges::sort(whole);
  return std::ranges::includes(whole, part);
}

}  // namespace

bool has_own_group(const Shard& shard) { return !shard.group().communicator().is_default; }

int owner_of(const Shard& shard, const Group& group) {
  if (!is_distributed(shard)) {
    return group.rank();
  }
  const std::vector<int> ranks = job_ranks_of(group);
  const int first = shard.group().communicator().job_rank(0);
  return static_cast<int>(std::ranges::find(ranks, first) - ranks.begin());
}

Json Item::add(Shard tensor) {
  tensors.push_back(std::move(tensor));
  return {{kTensorTag, tensors.size() - 1}};
}

void check_names(std::string_view operation, const std::vector<Item>& items) {
  std::set<std::string> seen;
  for (const Item& item : items) {
    if (item.kind == kinds::kRandom) {
      continue;
    }
    if (item.name.empty() || item.name[0] == '$' || !seen.insert(item.name).second) {
      throw std::invalid_argument(error_text(
          operation, "the name ", in_quotes(item.name), " is empty, starts with '$' or is ",
          "used twice. Give each entry of the state a name of its own."));
    }
  }
  if (seen.empty()) {
    throw std::invalid_argument(error_text(operation, "the state is empty. Name what to ",
                                           operation, ", such as the model."));
  }
}

TensorType full_type(const Shard& shard) {
  return {.dtype = shard.local().scalar_type(), .shape = shard.shape().vec()};
}

void check_plain(const std::string& key, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    throw Fault(in_quotes(key), " is not a dense tensor");
  }
  if (is_wrapper(tensor) || !tensor.has_storage() || tensor.is_quantized()) {
    throw Fault(in_quotes(key), " is a quantized tensor or a wrapper, which is no plain tensor");
  }
  if (tensor.numel() == 0 || tensor.is_meta()) {
    return;
  }
  if (is_locked(tensor) || tensor.storage().data() == nullptr ||
      tensor.storage().nbytes() < bytes_needed_by(tensor)) {
    throw Fault(in_quotes(key), " has no values, since its memory was freed or resized");
  }
}

void check_storable(const std::string& key, const Shard& shard, const Group& group) {
  const at::Tensor& local = shard.local();
  check_plain(key, local);
  if (!file_name_of(local.scalar_type()) ||
      full_type(shard).in_file().shape.size() > kMostDimensions) {
    throw Fault(in_quotes(key), " is ", full_type(shard).text(), ", which no file can hold");
  }
  if (is_distributed(shard) && shard.group() != group && !is_within(shard.group(), group)) {
    throw Fault(in_quotes(key), " is sharded over other ranks than those that take part. Name its ",
                "mesh or group in the options");
  }
}

void check_savable(const std::string& key, const Shard& shard, const Group& group) {
  check_storable(key, shard, group);
  if (shard.local().is_meta()) {
    throw Fault(in_quotes(key), " is on the meta device, and has no values");
  }
}

Identity identity_of(const Shard& shard) {
  const at::Tensor& local = shard.local();
  const void* memory = local.has_storage()
                           ? static_cast<const void*>(local.storage().unsafeGetStorageImpl())
                           : local.unsafeGetTensorImpl();
  return {memory,
          local.storage_offset(),
          shard.shape().vec(),
          local.layout() == at::kStrided ? local.strides().vec() : std::vector<int64_t>(),
          local.scalar_type(),
          local.is_conj(),
          local.is_neg()};
}

std::string UniqueNames::operator()(const std::string& name) {
  std::string unique = name;
  while (!taken_.emplace(unique, 1).second) {
    unique = name + "#" + std::to_string(++taken_[name]);
  }
  return unique;
}

at::Tensor plain_on_host(const at::Tensor& tensor) {
  const bool is_plain =
      tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  return is_plain ? tensor : host_copy(tensor);
}

std::string_view bytes_in(const at::Tensor& plain) {
  return {static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()};
}

}  // namespace shardine::detail
