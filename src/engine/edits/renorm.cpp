#include "engine/edits/renorm.h"

#include "device/memory.h"

#include <algorithm>
#include <map>

namespace shardine::detail {
namespace {

/// This rank's part of each editor's unsharded weight, in host memory.
std::vector<at::Tensor> exchange_edits(Communicator& communicator, const Site& site,
                                       const Parameter& parameter,
                                       const std::vector<int>& editors) {
  const int rank = communicator.rank();
  const ParameterStorage& storage = parameter.storage();
  const auto bytes_of_rank = [&](int owner) {
    return storage.spec().bytes(owner, storage.element_size());
  };
  std::vector<at::Tensor> edits;
  communicator.wait(site, communicator.post(site, [&](Transfer& transfer) {
    for (const int editor : editors) {
      if (editor != rank) {
        edits.push_back(host_bytes(bytes_of_rank(rank).size));
        transfer.receives.push_back({editor, edits.back()});
        continue;
      }
      const at::Tensor full = storage.full_bytes().cpu();
      edits.push_back(part_of(full, bytes_of_rank(rank)));
      for (int peer = 0; peer < communicator.size(); ++peer) {
        if (peer != rank) {
          transfer.sends.push_back({peer, part_of(full, bytes_of_rank(peer))});
        }
      }
    }
  }));
  return edits;
}

/// Undefined if an edit has done more than shrink values.
at::Tensor smallest_of(const at::Tensor& shard, const Parameter& parameter,
                       const std::vector<at::Tensor>& edits) {
  const at::ScalarType dtype = parameter.storage().full_layout().dtype;
  at::Tensor merged = shard;
  for (const at::Tensor& bytes : edits) {
    const at::Tensor edited = elements_of(bytes, dtype).to(shard.device());
    // The shard of an alias has this rank's edit already.
    if (!parameter.storage().is_alias() &&
        edited.abs().gt(shard.to(dtype).abs()).any().item<bool>()) {
      return {};
    }
    merged = edited.to(shard.scalar_type()).where(edited.abs().lt(merged.to(dtype).abs()), merged);
  }
  return merged;
}

}  // namespace

ParameterList merge_renormed_rows(Communicator& communicator, const Site& site,
                                  const Registry& registry, ParameterList& edited) {
  std::vector<uint64_t> ids;
  for (const auto& parameter : edited) {
    if (parameter->options().is_renormed) {
      ids.push_back(parameter->id());
    }
  }
  std::map<uint64_t, std::vector<int>> editors;
  const auto ids_by_rank = communicator.agree(site, ids);
  for (int rank = 0; rank < communicator.size(); ++rank) {
    for (const uint64_t id : ids_by_rank[rank]) {
      editors[id].push_back(rank);
    }
  }
  const PlainTensorScope plain;
  ParameterList written;
  for (const auto& [id, ranks] : editors) {
    const auto parameter = registry.at(id);
    const at::Tensor shard =
        elements_of(parameter->storage().shard_bytes(), parameter->storage().shard_layout().dtype);
    const at::Tensor merged =
        smallest_of(shard, *parameter, exchange_edits(communicator, site, *parameter, ranks));
    if (std::ranges::all_of(communicator.agree(site, merged.defined()), std::identity())) {
      shard.copy_(merged);
      std::erase(edited, written.emplace_back(parameter));
    }
  }
  return written;
}

}  // namespace shardine::detail
