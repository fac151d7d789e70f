#include "engine/edits/renorm.h"

#include "comm/collectives.h"
#include "device/memory.h"

#include <algorithm>
#include <map>

namespace shardine::detail {
namespace {

/// This rank's rows of each editor's unsharded weight.
std::vector<at::Tensor> exchange_edits(Communicator& communicator, const Site& site,
                                       const Parameter& parameter,
                                       const std::vector<int>& editors) {
  const int rank = communicator.rank();
  std::vector<at::Tensor> edits;
  communicator.wait(site, communicator.post(site, [&](Transfer& transfer) {
    for (const int editor : editors) {
      if (editor != rank) {
        edits.push_back(new_bytes(parameter.bytes(rank).size, parameter.device()));
        transfer.receives.push_back({editor, edits.back()});
        continue;
      }
      edits.push_back(part_of(parameter.memory, parameter.bytes(rank)));
      for (int peer = 0; peer < communicator.size(); ++peer) {
        if (peer != rank) {
          transfer.sends.push_back({peer, part_of(parameter.memory, parameter.bytes(peer))});
        }
      }
    }
  }));
  return edits;
}

/// Undefined if an edit has done more than shrink values.
at::Tensor smallest_of(const at::Tensor& rows, const Parameter& parameter,
                       const std::vector<at::Tensor>& edits) {
  const at::ScalarType dtype = parameter.whole().scalar_type();
  at::Tensor merged = rows;
  for (const at::Tensor& bytes : edits) {
    const at::Tensor edited = elements_of(bytes, dtype).to(rows.device());
    // The shard of an alias has this rank's edit already.
    if (!parameter.is_alias() && edited.abs().gt(rows.to(dtype).abs()).any().item<bool>()) {
      return {};
    }
    merged = edited.to(rows.scalar_type()).where(edited.abs().lt(merged.to(dtype).abs()), merged);
  }
  return merged;
}

}  // namespace

ParameterList merge_renormed_rows(Communicator& communicator, const Site& site,
                                  const Registry& registry, ParameterList& edited) {
  std::vector<uint64_t> ids;
  for (const auto& parameter : edited) {
    if (parameter->is_renormed) {
      ids.push_back(parameter->id);
    }
  }
  std::map<uint64_t, std::vector<int>> editors;
  const std::vector<std::string> bodies = communicator.agree(site, pack(ids));
  for (int rank = 0; rank < communicator.size(); ++rank) {
    for (const uint64_t id : unpack<uint64_t>(bodies[rank])) {
      editors[id].push_back(rank);
    }
  }
  const PlainTensorScope plain;
  ParameterList written;
  for (const auto& [id, ranks] : editors) {
    const auto parameter = registry.at(id);
    const at::Tensor rows = elements_of(parameter->rows(), parameter->shard().scalar_type());
    const at::Tensor merged =
        smallest_of(rows, *parameter, exchange_edits(communicator, site, *parameter, ranks));
    if (std::ranges::count(communicator.agree(site, merged.defined() ? "" : "grown"), "grown") ==
        0) {
      rows.copy_(merged);
      std::erase(edited, written.emplace_back(parameter));
    }
  }
  return written;
}

}  // namespace shardine::detail
