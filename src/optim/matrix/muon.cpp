// Each matrix is orthogonalized once, by one owner. A round has a matrix for each rank, replicas
// included: an all-to-all brings each owner its shards, another takes the results back, and an
// all-gather shares them among the replicas. Matrices are sorted by cost, so that the owners of a
// round take about as long.

#include "device/memory.h"
#include "optim/matrix/drivers.h"

#include <shardine/detail/options.h>
#include <shardine/optim/rules/muon.h>

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace shardine::detail {
namespace {

using MuonOptions = optim::rules::Muon<double>::Options;

MuonOptions muon_options(const Update& update) {
  return unflatten_options<MuonOptions, double>(update.settings->values);
}

double adjustment_of(const Update& update) {
  using optim::rules::AdjustLr;
  const auto rows = static_cast<double>(full_shape_of(*update.entry)[0]);
  const auto columns = static_cast<double>(full_shape_of(*update.entry)[1]);
  switch (muon_options(update).adjust_lr_fn.value_or(AdjustLr::kOriginal)) {
    case AdjustLr::kMatchRmsAdamW:
      return 0.2 * std::sqrt(std::max(rows, columns));
    case AdjustLr::kSpectralUnclamped:
      return std::sqrt(rows / columns);
    default:
      return std::sqrt(std::max(1.0, rows / columns));
  }
}

int64_t cost_of(const Update* update) {
  const auto [narrow, wide] = std::ranges::minmax(full_shape_of(*update->entry));
  return narrow * narrow * ((2 * wide) + narrow);
}

/// Advances the momentum, and returns this rank's shard of what is to be orthogonalized.
at::Tensor direction_of(Update update, RunUpdate run) {
  Entry entry = *update.entry;
  const bool is_double = entry.param->dtype() == at::kDouble;
  const at::Tensor direction = new_like(*entry.param, is_double ? at::kDouble : at::kBFloat16);
  entry.param = Borrowed::borrowed(direction);
  entry.master = Borrowed();
  update.entry = &entry;
  update.coding.rounds_weights = false;
  run(update);
  return direction.to(at::kBFloat16);
}

/// The Newton-Schulz iteration X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ, in bf16 as torch has it. It
/// overwrites `matrix`, which is contiguous.
at::Tensor orthogonalized(at::Tensor matrix, const MuonOptions& options) {
  const auto [a, b, c] = options.ns_coefficients;
  const bool is_tall = matrix.size(0) > matrix.size(1);  // then all of it is transposed
  matrix.div_(at::linalg_vector_norm(matrix).clamp_min_(options.eps));
  for (int step = 0; step < options.ns_steps; ++step) {
    const at::Tensor gram = is_tall ? matrix.t().mm(matrix) : matrix.mm(matrix.t());
    const at::Tensor factor = at::addmm(gram, gram, gram, b, c);
    matrix = is_tall ? at::addmm(matrix, matrix, factor, a) : at::addmm(matrix, factor, matrix, a);
  }
  return matrix;
}

/// The start of a row of a buffer, as a shard.
at::Tensor shard_in(const at::Tensor& row, const Box& box) {
  return row.narrow(0, 0, box.numel()).view(box.sizes);
}

void run_round(const MatrixBatch& batch, std::span<const Update* const> round, RunUpdate run) {
  const int64_t shards = batch.shards->size();
  const int64_t first_of_replica = batch.replicas->index() * shards;
  int64_t width = 0;
  for (const Update* update : round) {
    const ShardSpec& spec = *update->entry->spec;
    width = std::max(width, spec.box(spec.shard_group()[0]).numel());
  }
  const at::TensorOptions halves = round[0]->entry->param->options().dtype(at::kBFloat16);
  const at::Tensor results = at::empty({batch.replicas->size() * shards, width}, halves);
  const at::Tensor of_replica = results.narrow(0, first_of_replica, shards);
  const at::Tensor of_owner = at::empty({shards, width}, halves);
  for (size_t index = 0; index < round.size(); ++index) {
    shard_in(results[static_cast<int64_t>(index)], round[index]->entry->spec->box())
        .copy_(direction_of(*round[index], run));
  }
  batch.shards->all_to_all(batch.site, bytes_of(of_owner), bytes_of(of_replica)).wait(batch.site);
  if (const size_t own = first_of_replica + batch.shards->index(); own < round.size()) {
    const ShardSpec& spec = *round[own]->entry->spec;
    const auto for_each_box = [&](const auto& action) {
      for (int member = 0; member < shards; ++member) {
        const Box box = spec.box(spec.shard_group()[member]);
        action(box, shard_in(of_owner[member], box));
      }
    };
    at::Tensor full = at::empty(spec.shape(), halves);
    for_each_box([&](const Box& box, const at::Tensor& shard) { box.of(full).copy_(shard); });
    full = orthogonalized(full, muon_options(*round[own]));
    for_each_box([&](const Box& box, const at::Tensor& shard) { shard.copy_(box.of(full)); });
  }
  batch.shards->all_to_all(batch.site, bytes_of(of_replica), bytes_of(of_owner)).wait(batch.site);
  batch.replicas->all_gather(batch.site, bytes_of(results)).wait(batch.site);
  for (size_t index = 0; index < round.size(); ++index) {
    const Update& update = *round[index];
    update_weights(update,
                   shard_in(results[static_cast<int64_t>(index)], update.entry->spec->box()),
                   adjustment_of(update), run);
  }
}

}  // namespace

void step_muon(const MatrixBatch& batch, RunUpdate run) {
  std::vector<const Update*> updates = batch.updates;
  std::erase_if(updates, [](const Update* update) { return cost_of(update) == 0; });
  if (!batch.shards) {
    for (const Update* update : updates) {
      const at::Tensor direction = direction_of(*update, run).contiguous();
      update_weights(*update, orthogonalized(direction, muon_options(*update)),
                     adjustment_of(*update), run);
    }
    return;
  }
  std::ranges::stable_sort(updates, std::greater(), cost_of);
  const size_t owners = size_t{1} * batch.shards->size() * batch.replicas->size();
  for (size_t first = 0; first < updates.size(); first += owners) {
    run_round(batch, std::span(updates).subspan(first, std::min(owners, updates.size() - first)),
              run);
  }
}

}  // namespace shardine::detail
