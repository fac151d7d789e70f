#include "frontend/distribute.h"

#include "comm/collectives.h"
#include "comm/sum.h"
#include "device/memory.h"
#include "engine/parameter/parameter.h"
#include "sharding/shard_spec.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <map>

namespace shardine::detail {

const Site& sharding_site() {
  static const Site site{"shard", "the sharding of a model"};
  return site;
}

namespace {

/// What rank 0 has of a tensor.
struct Source {
  bool has_values;
  at::MemoryFormat format;
};

std::vector<Source> sources_of(Communicator& communicator,
                               const std::vector<NamedTensor>& tensors) {
  std::vector<Source> own;
  own.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    own.push_back({.has_values = !tensor.is_meta() && tensor.layout() == at::kStrided,
                   .format = tensor.suggest_memory_format()});
  }
  return unpack<Source>(communicator.agree(sharding_site(), pack(own))[0]);
}

}  // namespace

void check_device(const std::string& name, const at::Tensor& tensor, const Policy& policy) {
  if (!tensor.is_cpu() && !tensor.is_meta() && tensor.device() != policy.device) {
    throw std::invalid_argument(error_text(
        "shard", "'", name, "' is on ", tensor.device(), ", but the model is to compute on ",
        policy.device, ". Name its device in the options or the mesh, or move it to the CPU."));
  }
}

void check_tie(const std::string& name, const Policy& first, const Policy& second) {
  if (!first.treats_weights_as(second)) {
    throw std::invalid_argument(error_text(
        "shard", "'", name, "' is tied to a weight of a unit with another strategy, mesh, ",
        "precision or offload. Give both units the same, or make them one unit."));
  }
}

void check_distinct_memory(const std::vector<NamedTensor>& parameters) {
  std::map<const void*, const NamedTensor*> by_address;
  for (const NamedTensor& named : parameters) {
    if (named.tensor.is_meta() || named.tensor.numel() == 0) {
      continue;
    }
    const NamedTensor& first =
        *by_address.emplace(named.tensor.const_data_ptr(), &named).first->second;
    if (!first.tensor.is_same(named.tensor) &&
        (first.tensor.requires_grad() || named.tensor.requires_grad())) {
      throw std::invalid_argument(error_text(
          "shard", "'", first.name, "' and '", named.name, "' are two parameters in one ",
          "memory. To tie them, use the same parameter in both places; else clone one."));
    }
  }
}

bool check_same_model(const Group& group, const std::string& options,
                      const std::vector<NamedTensor>& tensors) {
  Communicator& communicator = group.communicator();
  if (const Difference difference = first_difference(communicator.agree(sharding_site(), options));
      difference.rank != 0) {
    communicator.refuse(error_text("shard", "the ranks passed different options: rank 0 has ",
                                   difference.first, " where rank ", difference.rank, " has ",
                                   difference.theirs, ". Pass the same on every rank."));
  }
  std::string lines;
  for (const auto& [name, tensor] : tensors) {
    lines += c10::str("'", name, "' as ", describe(tensor.sizes(), tensor.scalar_type()), "\n");
  }
  if (const Difference difference = first_difference(communicator.agree(sharding_site(), lines));
      difference.rank != 0) {
    const auto or_nothing = [](const std::string& line) {
      return line.empty() ? "nothing more" : line;
    };
    communicator.refuse(error_text("shard", "the ranks built different models: rank 0 has ",
                                   or_nothing(difference.first), " where rank ", difference.rank,
                                   " has ", or_nothing(difference.theirs),
                                   ". Build the same model on every rank."));
  }
  const bool has_meta =
      std::ranges::any_of(tensors, [](const NamedTensor& named) { return named.tensor.is_meta(); });
  return std::ranges::count(communicator.agree(sharding_site(), has_meta ? "meta" : ""), "meta") >
         0;
}

at::Tensor scatter_rows(const Group& group, const Policy& policy, const at::Tensor& tensor) {
  Communicator& communicator = group.communicator();
  const Source source = sources_of(communicator, {{"", tensor}})[0];
  const ShardSpec spec(tensor.sizes(), policy.mesh);
  const int rank = group.rank();
  const auto empty_rows = [&](int owner, at::Device device) {
    return at::empty_strided(spec.box(owner).sizes, strides_for(tensor.sizes(), source.format),
                             tensor.options().device(device));
  };
  const auto rows_of = [&](int owner, at::Device device) {
    return empty_rows(owner, device).copy_(spec.shard_of(tensor, owner));
  };
  at::Tensor own;
  communicator.wait(sharding_site(), communicator.post(sharding_site(), [&](Transfer& transfer) {
    if (rank != 0 && source.has_values) {
      own = empty_rows(rank, at::kCPU);
      transfer.receives.push_back({0, bytes_of(own)});
      return;
    }
    own = rows_of(rank, tensor.is_meta() ? tensor.device() : policy.home());
    if (!source.has_values) {
      return;
    }
    for (const int owner : spec.shard_group().ranks()) {
      const Subgroup replicas = spec.replica_group(owner);
      const std::vector<int> peers = owner == rank ? replicas.peers() : replicas.ranks();
      const at::Tensor rows = peers.empty() ? at::Tensor() : bytes_of(rows_of(owner, at::kCPU));
      for (const int peer : peers) {
        transfer.sends.push_back({peer, rows});
      }
    }
  }));
  const PlainTensorScope plain;
  return own.is_meta() || own.device() == policy.home()
             ? own
             : empty_rows(rank, policy.home()).copy_(own);
}

std::vector<at::Tensor> broadcast_buffers(const Group& group,
                                          const std::vector<NamedTensor>& buffers) {
  Communicator& communicator = group.communicator();
  const std::vector<Source> sources = sources_of(communicator, buffers);
  const PlainTensorScope plain;
  std::vector<at::Tensor> results;
  for (size_t i = 0; i < buffers.size(); ++i) {
    at::Tensor& buffer = results.emplace_back(buffers[i].tensor);
    if (!sources[i].has_values || group.size() == 1) {
      continue;
    }
    const at::Tensor values =
        group.rank() == 0 ? host_copy(buffer) : at::empty(buffer.sizes(), buffer.scalar_type());
    broadcast_in_place(communicator, sharding_site(), values, 0);
    if (buffer.is_meta()) {
      buffer = values;
    } else if (group.rank() != 0 && buffer.is_non_overlapping_and_dense()) {
      buffer.variable_data().copy_(values);
    } else if (group.rank() != 0) {
      buffer.set_data(values.to(buffer.device()));
    }
  }
  return results;
}

}  // namespace shardine::detail
