#include "checkpoint/item.h"

#include "checkpoint/values.h"
#include "comm/collectives.h"

namespace shardine::detail {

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

TensorType whole_type(const Shard& shard) {
  return {.dtype = shard.local().scalar_type(), .shape = shard.shape().vec()};
}

void check_storable(const std::string& key, const Shard& shard, const Group& group) {
  const at::Tensor& local = shard.local();
  if (local.layout() != at::kStrided || local.is_nested()) {
    throw Fault(in_quotes(key), " is not a dense tensor");
  }
  if (!file_name_of(local.scalar_type()) ||
      whole_type(shard).in_file().shape.size() > kMostDimensions) {
    throw Fault(in_quotes(key), " is ", whole_type(shard).text(), ", which no file can hold");
  }
  if (is_spread(shard) && shard.group() != group) {
    throw Fault(in_quotes(key), " is sharded over other ranks than those that take part. Name its ",
                "mesh or group in the options");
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
          local.strides().vec(),
          local.scalar_type(),
          local.is_conj() || local.is_neg()};
}

std::string UniqueNames::operator()(const std::string& name) {
  std::string unique = name;
  for (int number = 2; !taken_.insert(unique).second; ++number) {
    unique = c10::str(name, "#", number);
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
