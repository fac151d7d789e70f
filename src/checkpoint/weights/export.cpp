#include "checkpoint/weights/export.h"

#include "checkpoint/copies.h"
#include "checkpoint/format/values.h"
#include "checkpoint/model_parts.h"
#include "checkpoint/reading/opening.h"
#include "checkpoint/stages.h"
#include "comm/exchanges.h"
#include "comm/thread_guard.h"
#include "device/memory.h"
#include "sharding/shard_spec.h"

#include <ATen/ops/empty.h>

namespace shardine::detail {
namespace {

/// What a rank has of the first copy of a tensor. See Note [Copies].
struct Offer {
  std::string name;
  TensorType type;
  Box box;

  static auto fields(auto& self) { return std::tie(self.name, self.type, self.box); }
};

/// A model's tensors by name, each under the first of its names.
struct Exported {
  std::map<std::string, Shard> shards = {};
  std::vector<std::string> order = {};
  std::map<std::string, size_t> indices = {};  ///< in the item
};

/// On rank 0, the tensors of all ranks, and for each the ranks that send a box of it.
struct ExportPlan {
  std::vector<NamedType> types = {};
  std::map<std::string, std::vector<std::pair<int, Box>>> boxes = {};
};

ExportPlan plan_of(const std::vector<std::vector<Offer>>& by_rank) {
  ExportPlan plan;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const Offer& offer : by_rank[rank]) {
      auto& boxes = plan.boxes[offer.name];
      if (boxes.empty()) {
        plan.types.push_back({offer.name, offer.type});
      }
      boxes.emplace_back(rank, offer.box);
    }
  }
  return plan;
}

/// Collective. On rank 0, which passes all `boxes`, it returns the full tensor. `own` is this
/// rank's box in host memory, or undefined if it sends none.
at::Tensor gather_on_first(const Stages& stages, const at::Tensor& own, const TensorType& type,
                           const std::vector<std::pair<int, Box>>& boxes) {
  const PlainTensorScope plain;
  Communicator& communicator = stages.group().communicator();
  if (boxes.size() == 1 && own.defined()) {
    return own;
  }
  at::Tensor full;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  const auto fill = [&](Transfer& transfer) {
    if (stages.rank() != 0) {
      if (own.defined()) {
        transfer.sends.push_back({0, bytes_of(own)});
      }
      return;
    }
    full = at::empty(type.shape, type.dtype);
    for (const auto& [rank, box] : boxes) {
      const at::Tensor part = box.of(full);
      if (rank == 0) {
        part.copy_(own);
      } else if (part.is_contiguous()) {
        transfer.receives.push_back({rank, bytes_of(part)});
      } else {
        copies.emplace_back(part, at::empty(box.sizes, type.dtype));
        transfer.receives.push_back({rank, bytes_of(copies.back().second)});
      }
    }
  };
  communicator.wait(stages.site(), communicator.post(stages.site(), fill));
  for (const auto& [part, received] : copies) {
    part.copy_(received);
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

Exported exported_of(const Item& item, const Group& group) {
  std::multimap<size_t, std::string> in_order;
  for (const auto& entry : item.value.items()) {
    in_order.emplace(tensor_to_export(entry.key(), entry.value()).get<size_t>(), entry.key());
  }
  Exported exported;
  std::set<Identity> seen;
  for (const auto& [index, name] : in_order) {
    const Shard& shard = item.tensors.at(index);
    check_savable(name, shard, group);
    if (seen.insert(identity_of(shard)).second) {
      exported.shards.emplace(name, shard);
      exported.order.push_back(name);
      exported.indices[name] = index;
    }
  }
  return exported;
}

c10::ScalarType dtype_in(const ExportForm& form, c10::ScalarType own) {
  return is_plain_float(own) ? form.dtype.value_or(own) : own;
}

[[noreturn]] void refuse_copies(const std::string& name, const char* how_to_export_one) {
  throw Fault("the ranks have copies of ", in_quotes(name), " that differ. Give the weights of ",
              "pipeline stages the names of the whole model, and start tensor-parallel ranks ",
              "from the same weights. To export one copy, ", how_to_export_one);
}

/// Only a weight that was sharded or trained counts. Of a buffer, an export has rank 0's copy.
void check_one_copy(const Manifest& manifest, const std::map<std::string, std::string>& names) {
  const std::set<std::string> trained = keys_of_trained_parameters(manifest);
  for (const auto& [key, name] : names) {
    const std::string first = without_rank(key);
    if (const auto* later = manifest.later_copy_of(first);
        later != nullptr && (later->second.was_sharded() || trained.contains(first))) {
      refuse_copies(name, "load it on the mesh that saved it, and call shardine.export");
    }
  }
}

/// Also drops the tensors of which this rank sends nothing.
std::vector<Offer> offers_of(Exported& exported, const Copies& copies) {
  std::vector<Offer> offers;
  for (const std::string& name : exported.order) {
    const Shard shard = exported.shards.at(name);
    if (copies.differs(name)) {
      refuse_copies(name, "name its mesh or group in the options");
    }
    const RankMesh& mesh = shard.spec().mesh();
    if (copies.is_first(name) && mesh.replica_index(mesh.rank()) == mesh.replica_index(0)) {
      offers.push_back({name, full_type(shard), shard.spec().box()});
    } else {
      exported.shards.erase(name);
    }
  }
  return offers;
}

}  // namespace

void export_item(const Group& group, const Path& folder, const std::function<Item()>& model,
                 const ExportForm& form, const LateValues& late_values) {
  const Stages stages(group, "export", folder, "No earlier export is lost.");
  Item item;
  Exported exported;
  stages.run([&] { exported = exported_of(item = model(), group); });
  const Copies copies(stages, exported.shards, Copies::Compare::kSharded);
  std::vector<Offer> offers;
  stages.run([&] {
    offers = offers_of(exported, copies);
    for (Offer& offer : offers) {
      offer.type.dtype = dtype_in(form, offer.type.dtype);
    }
  });
  ExportPlan plan = plan_of(stages.gather(offers));

  std::optional<WeightsWriter> writer;
  std::optional<ByteProgress> progress;
  std::vector<size_t> order;
  const std::vector<std::string> names = stages.run_on_first([&] {
    writer.emplace(folder, plan.types, form.max_file_bytes, item.attachments, form.stem);
    int64_t bytes = 0;
    for (const NamedType& each : plan.types) {
      bytes += each.type.bytes();
    }
    progress.emplace("export", bytes, true);
    order = WeightsWriter::order_of(plan.types, form.max_file_bytes);
    std::vector<std::string> in_order(order.size());
    std::ranges::transform(order, in_order.begin(), [&](size_t i) { return plan.types[i].name; });
    return in_order;
  });
  at::Tensor last;
  const auto write_last = [&] {
    if (const at::Tensor full = std::exchange(last, {}); writer && progress && full.defined()) {
      writer->append(bytes_in(full));
      progress->advance(std::ssize(bytes_in(full)));
    }
  };
  for (size_t index = 0; index < names.size(); ++index) {
    const ThreadGuard::Turn turn(group.communicator().threads(), stages.site());
    at::Tensor own;
    stages.run(write_last);
    stages.run([&] {
      const auto known = exported.indices.find(names[index]);
      const auto late = late_values && known != exported.indices.end() ? late_values(known->second)
                                                                       : std::nullopt;
      if (const auto shard = exported.shards.find(names[index]); shard != exported.shards.end()) {
        const PlainTensorScope plain;
        const at::Tensor local = late.value_or(shard->second.local());
        own = plain_on_host(local.to(dtype_in(form, local.scalar_type())));
      }
    });
    last = gather_on_first(stages, own, writer ? plan.types[order[index]].type : TensorType(),
                           plan.boxes[names[index]]);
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
  Source source = open_checked(store_of(expanded(checkpoint)), checkpoint);
  const auto& model = *about(checkpoint, [&] { return &model_named(source.manifest(), name); });
  std::map<std::string, std::string> names;  // by key
  const Json joined = joined_model(model.second.value, model.second);
  for (const auto& entry : joined.items()) {
    const std::string key = tensor_to_export(entry.key(), entry.value());
    if (!names.contains(key) || key == model.first + "." + entry.key()) {
      names[key] = entry.key();
    }
  }
  about(checkpoint, [&] { check_one_copy(source.manifest(), names); });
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
      const at::Tensor rows = source.read(
          {{key, Box::all_of(type.shape).with_rows({row, std::min(step, type.rows() - row)})}})[0];
      writer.append(bytes_in(rows));
      progress(done += std::ssize(bytes_in(rows)), total);
    }
  }
  writer.finish();
}

}  // namespace shardine::detail
