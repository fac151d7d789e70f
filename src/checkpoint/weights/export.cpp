#include "checkpoint/weights/export.h"

#include "checkpoint/format/values.h"
#include "checkpoint/reading/opening.h"
#include "checkpoint/stages.h"
#include "comm/exchanges.h"
#include "comm/thread_guard.h"
#include "device/memory.h"
#include "sharding/shard_spec.h"

namespace shardine::detail {
namespace {

/// Collective: on rank 0, the bytes of the full tensor.
at::Tensor gather_on_first(const Stages& stages, const Shard& shard,
                           c10::function_ref<void()> write_last) {
  const ShardSpec& spec = shard.spec();
  const std::vector<int> senders = spec.shard_group(0).peers();
  const int rank = shard.group().rank();
  const size_t element_size = shard.local().element_size();
  at::Tensor own;
  at::Tensor full;
  Communicator& communicator = stages.group().communicator();
  const ThreadGuard::Turn turn(communicator.threads(), stages.site());
  stages.run([&] {
    const PlainTensorScope plain;
    write_last();
    if (stages.rank() == 0 || std::ranges::count(senders, rank) > 0) {
      own = full = bytes_of(plain_on_host(shard.local()));
    }
    if (stages.rank() == 0 && !spec.is_replicated()) {
      full = host_bytes(full_type(shard).bytes());
      part_of(full, spec.bytes(0, element_size)).copy_(own);
    }
  });
  if (!spec.is_replicated()) {
    communicator.wait(stages.site(), communicator.post(stages.site(), [&](Transfer& transfer) {
      for (const int owner : senders) {
        if (rank == 0) {
          transfer.receives.push_back({owner, part_of(full, spec.bytes(owner, element_size))});
        } else if (rank == owner) {
          transfer.sends.push_back({0, own});
        }
      }
    }));
  }
  return full;
}

const Json& tensor_to_export(const std::string& name, const Json& value) {
  if (tensor_in(value) == nullptr) {
    throw Fault(in_quotes(name), " is not a tensor, and the layout holds nothing else");
  }
  return *tensor_in(value);
}

const std::pair<const std::string, StoredItem>& model_named(const Manifest& manifest,
                                                            const std::string& name) {
  std::vector<const std::pair<const std::string, StoredItem>*> models;
  std::string names;
  for (const auto& item : manifest.items) {
    if (item.second.kind == kinds::kModel && item.second.value.is_object()) {
      names += (names.empty() ? "" : ", ") + in_quotes(item.first);
      if (name.empty() || item.first == name) {
        models.push_back(&item);
      }
    }
  }
  if (models.size() != 1) {
    throw names.empty() ? Fault("it holds no model") : Fault("name one of its models: ", names);
  }
  if (models[0]->second.type.starts_with("Peft")) {
    throw Fault("only peft knows the names of its adapter. Load it, and call shardine.export");
  }
  return *models[0];
}

}  // namespace

void export_item(const Group& group, const Path& folder, const std::function<Item()>& model,
                 int64_t max_file_bytes) {
  const Stages stages(group, "export", folder, "No earlier export is lost.");
  Item item;
  std::vector<NamedType> types;
  std::vector<const Shard*> shards;
  std::string lines;
  stages.run([&] {
    item = model();
    std::multimap<size_t, std::string> in_order;
    for (const auto& entry : item.value.items()) {
      in_order.emplace(tensor_to_export(entry.key(), entry.value()).get<size_t>(), entry.key());
    }
    std::set<Identity> seen;
    for (const auto& [index, name] : in_order) {
      const Shard& shard = item.tensors.at(index);
      check_storable(name, shard, group);
      if (shard.local().is_meta()) {
        throw Fault(in_quotes(name), " is on the meta device, and has no values");
      }
      if (seen.insert(identity_of(shard)).second) {
        types.push_back({name, full_type(shard)});
        shards.push_back(&shard);
        lines += c10::str(in_quotes(name), " as ", full_type(shard).text(), " in ",
                          shard.spec().mesh().shards(), " shards\n");
      }
    }
  });
  stages.require_same(lines);

  std::optional<WeightsWriter> writer;
  stages.run([&] {
    if (stages.rank() == 0) {
      writer.emplace(folder, types, max_file_bytes, item.attachments);
    }
  });
  // Each write is part of the next stage, in which all ranks would hear of its error.
  at::Tensor last;
  const auto write_last = [&] {
    if (const at::Tensor bytes = std::exchange(last, {}); writer && bytes.defined()) {
      writer->append(bytes_in(bytes));
    }
  };
  for (const size_t index : WeightsWriter::order_of(types, max_file_bytes)) {
    last = gather_on_first(stages, *shards[index], write_last);
  }
  stages.run([&] {
    write_last();
    if (writer) {
      writer->finish();
    }
  });
}

void export_stored(const Path& checkpoint, const std::string& name, const Path& folder,
                   int64_t max_file_bytes, const OnBytes& progress) {
  constexpr int64_t kBytesAtOnce = int64_t{256} << 20;
  Source source = open_checked(local_store(), checkpoint);
  const auto& model = *about(checkpoint, [&] { return &model_named(source.manifest(), name); });
  std::map<std::string, std::string> names;  // by key
  for (const auto& entry : model.second.value.items()) {
    const std::string key = tensor_to_export(entry.key(), entry.value());
    if (!names.contains(key) || key == model.first + "." + entry.key()) {
      names[key] = entry.key();
    }
  }
  std::vector<NamedType> types;
  int64_t total = 0;
  std::vector<std::string> keys;
  for (const auto& [key, own_name] : names) {
    keys.push_back(key);
    total += types.emplace_back(NamedType{own_name, source.type_of(key)}).type.bytes();
  }
  WeightsWriter writer(folder, types, max_file_bytes, model.second.attachments);
  int64_t done = 0;
  for (const size_t index : WeightsWriter::order_of(types, max_file_bytes)) {
    const std::string& key = keys[index];
    const TensorType& type = source.type_of(key);
    const int64_t step =
        std::max<int64_t>(kBytesAtOnce / std::max<int64_t>(type.row_bytes(), 1), 1);
    for (int64_t row = 0; row < type.rows() && type.bytes() > 0; row += step) {
      const at::Tensor rows = source.read({{key, {row, std::min(step, type.rows() - row)}}})[0];
      writer.append(bytes_in(rows));
      progress(done += std::ssize(bytes_in(rows)), total);
    }
  }
  writer.finish();
}

}  // namespace shardine::detail
