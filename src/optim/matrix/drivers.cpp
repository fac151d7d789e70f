#include "optim/matrix/drivers.h"

#include "base/text.h"
#include "comm/backends.h"
#include "comm/thread_guard.h"
#include "device/memory.h"
#include "optim/grid/executor.h"

namespace shardine::detail {
namespace {

bool is_shared(const Entry& entry) {
  return entry.spec != nullptr && entry.spec->mesh().size() > 1;
}

Site site_of(const RuleRow& rule) {
  return {"optim", c10::str("a step of ", rule.traits.name), {}, Site::Kind::kGradients};
}

bool go_together(const Entry& a, const Entry& b) {
  const auto is_double = [](const Entry& entry) { return entry.param->dtype() == at::kDouble; };
  return a.param->device() == b.param->device() && is_double(a) == is_double(b) &&
         is_shared(a) == is_shared(b) &&
         (!is_shared(a) || (*a.ranks == *b.ranks && a.spec->mesh() == b.spec->mesh()));
}

}  // namespace

void agree_on_matrices(const RuleRow& rule, std::span<const Entry> entries) {
  std::vector<std::pair<Group, std::vector<int64_t>>> shapes;
  for (const Entry& entry : entries) {
    if (!is_shared(entry)) {
      continue;
    }
    auto found = std::ranges::find(shapes, *entry.ranks, [](auto& each) { return each.first; });
    found = found != shapes.end() ? found : shapes.insert(found, {*entry.ranks, {}});
    found->second.push_back(entry.grad->defined() ? entry.spec->numel() : -1);
  }
  for (const auto& [group, own] : shapes) {
    Communicator& communicator = group.communicator();
    if (communicator.compare(site_of(rule), hash_of(serialize(own))).size() > 1) {
      communicator.refuse(error_text("optim", rule.traits.name, ": the ranks have gradients for ",
                                     "different parameters. Clear and freeze them alike on all."));
    }
  }
}

void update_weights(const Update& update, const at::Tensor& direction, double scalar,
                    RunUpdate run) {
  const at::Tensor& param = *update.entry->param;
  const bool is_readable = have_same_layout(direction, param) &&
                           (direction.dtype() == at::kDouble) == (param.dtype() == at::kDouble);
  Entry entry;
  entry.group = update.entry->group;
  entry.param = update.entry->param;
  entry.master = update.entry->master;
  entry.grad = Borrowed::owned(at::Tensor(
      is_readable ? direction
                  : new_like(param, c10::promoteTypes(param.scalar_type(), direction.scalar_type()))
                        .copy_(direction)));
  run({.entry = &entry,
       .settings = update.settings,
       .progress = {.step = update.progress.step, .scalars = {scalar, 0}},
       .coding = update.coding});
}

void step_matrices(const RuleRow& rule, std::span<const Update> updates, RunUpdate run) {
  std::vector<MatrixBatch> batches;
  for (const Update& update : updates) {
    const auto found = std::ranges::find_if(batches, [&](const MatrixBatch& batch) {
      return go_together(*batch.updates[0]->entry, *update.entry);
    });
    (found != batches.end() ? *found : batches.emplace_back()).updates.push_back(&update);
  }
  for (MatrixBatch& batch : batches) {
    const PlainTensorScope plain;
    const Entry& first = *batch.updates[0]->entry;
    batch.site = site_of(rule);
    std::optional<ThreadGuard::Turn> turn;
    if (is_shared(first)) {
      Communicator& communicator = first.ranks->communicator();
      turn.emplace(communicator.threads(), batch.site);
      const at::Device device = first.param->device();
      batch.shards = communicator.backends().of(batch.site, first.spec->shard_group(), device);
      batch.replicas = communicator.backends().of(batch.site, first.spec->replica_group(), device);
    }
    (rule.traits.name == std::string_view("Muon") ? step_muon : step_adafactor)(batch, run);
  }
}

}  // namespace shardine::detail
