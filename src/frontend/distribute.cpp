#include "frontend/distribute.h"

#include "comm/backends.h"
#include "comm/exchanges.h"
#include "comm/thread_guard.h"
#include "compat/tensor.h"
#include "device/host_memory.h"
#include "device/memory.h"
#include "engine/parameter/parameter.h"
#include "sharding/random_fills.h"
#include "sharding/shard_spec.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <unordered_set>

namespace shardine::detail {
namespace {

/// What rank 0 has of a tensor.
struct Source {
  bool has_values;
  at::MemoryFormat format;

  static Source of(const at::Tensor& tensor) {
    return {.has_values = !tensor.is_meta() && tensor.layout() == at::kStrided,
            .format = tensor.suggest_memory_format()};
  }
  static auto fields(auto& self) { return std::tie(self.has_values, self.format); }
};

at::Tensor scatter(Communicator& communicator, const Policy& policy, const at::Tensor& full) {
  const ThreadGuard::Turn turn(communicator.threads(), sharding_site());
  const Source source = communicator.compare(sharding_site(), Source::of(full))[0];
  const ShardSpec spec(full.sizes(), policy.mesh, policy.dim);
  const int rank = communicator.rank();
  const auto empty_shard = [&](int owner, at::Device device) {
    return at::empty_strided(spec.box(owner).sizes, shard_strides(spec, owner, source.format),
                             full.options().device(device));
  };
  const auto copy_shard = [&](int owner, at::Device device) {
    return empty_shard(owner, device).copy_(spec.shard_of(full, owner));
  };
  // Rank 0 scatters to its own replica, whose ranks broadcast to the others.
  const bool travels = source.has_values && communicator.has_peers();
  const Subgroup first_replica = spec.shard_group(0);
  const bool is_in_first = spec.mesh().replica_index(rank) == spec.mesh().replica_index(0);
  at::Tensor own;
  communicator.wait(sharding_site(), communicator.post(sharding_site(), [&](Transfer& transfer) {
    if (rank == 0 || !travels) {
      own = copy_shard(rank, full.is_meta() ? full.device() : policy.home());
    } else {
      own = empty_shard(rank, is_in_first ? at::kCPU : policy.home());
    }
    if (travels && rank != 0 && is_in_first) {
      transfer.receives.push_back({0, bytes_of(own)});
    }
    for (const int owner : travels&& rank == 0 ? first_replica.peers() : std::vector<int>()) {
      transfer.sends.push_back({owner, bytes_of(copy_shard(owner, at::kCPU))});
    }
  }));
  const PlainTensorScope plain;
  if (!own.is_meta() && own.device() != policy.home()) {
    own = empty_shard(rank, policy.home()).copy_(own);
  }
  if (travels && spec.mesh().replicas() > 1) {
    communicator.backends()
        .of(sharding_site(), spec.replica_group(), policy.home())
        ->broadcast(sharding_site(), bytes_of(own), spec.mesh().replica_index(0))
        .wait(sharding_site());
  }
  return own;
}

void broadcast_buffer(Communicator& communicator, const at::Tensor& buffer) {
  const PlainTensorScope plain;
  const bool is_first = communicator.rank() == 0;
  const at::Tensor values =
      is_first ? host_copy(buffer) : at::empty(buffer.sizes(), buffer.scalar_type());
  broadcast_in_place(communicator, sharding_site(), values, 0);
  if (is_first) {
    return;
  }
  if (buffer.is_meta()) {
    leave_meta_device(buffer, values);
  } else if (buffer.is_non_overlapping_and_dense()) {
    buffer.variable_data().copy_(values);
  } else {
    buffer.set_data(values.to(buffer.device()));
  }
}

}  // namespace

void distribute_model(const ModelOutline& model, const ParameterSteps& steps) {
  Communicator& communicator = model.group.communicator();
  communicator.backends().prepare(sharding_site(), model.policy.device);
  communicator.backends().prepare(sharding_site(), model.policy.home());
  // Now, so that `describe` can name it, and a failure to connect changes nothing.
  const RankMesh& mesh = model.policy.mesh;
  communicator.backends().of(sharding_site(), mesh.shard_group(mesh.rank()), model.policy.device);
  share_buffers(model.group, model.buffers, model.policy.device);
  const at::Device device = model.policy.device;
  const bool leaves_a_device = std::ranges::any_of(model.parameters, [&](const auto& each) {
    return !each.earlier && each.tensor.device().type() == device.type() &&
           each.tensor.device() != device;
  });
  std::unordered_set<const c10::TensorImpl*> done;
  // One at a time, so that no more than one parameter exists twice.
  for (const ParameterOutline& parameter : model.parameters) {
    if (parameter.earlier || !done.insert(parameter.tensor.unsafeGetTensorImpl()).second) {
      continue;
    }
    if (!parameter.policy.holds_values) {
      steps.take_over(parameter, {});
      continue;
    }
    if (at::Tensor shard = steps.ready_shard ? steps.ready_shard(parameter) : at::Tensor();
        shard.defined()) {
      steps.take_over(parameter, std::move(shard));
      continue;
    }
    at::Tensor full;
    communicator.prepare(sharding_site(), [&] { full = steps.first_value(parameter.tensor); });
    const int64_t bytes = full.is_cpu() ? full.numel() * full.element_size() : 0;
    steps.take_over(parameter, scatter(communicator, parameter.policy, full));
    note_freed(bytes);
  }
  if (leaves_a_device) {
    empty_cache_of(device.type());  // that device is another rank's
  }
}

void share_buffers(const Group& group, const std::vector<NamedTensor>& buffers, at::Device device) {
  std::vector<Source> own;
  own.reserve(buffers.size());
  for (const auto& [name, buffer] : buffers) {
    own.push_back(Source::of(buffer));
  }
  const std::vector<Source> sources = group.communicator().compare(sharding_site(), own)[0];
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (sources[i].has_values && group.communicator().has_peers()) {
      broadcast_buffer(group.communicator(), buffers[i].tensor);
    }
  }
  for (const auto& [name, buffer] : buffers) {
    if (is_on_default_device(buffer, device)) {
      move_in_place(buffer, device);
    }
  }
}

void move_in_place(const at::Tensor& tensor, at::Device device) {
  if (tensor.defined() && tensor.device() != device) {
    const c10::NoGradGuard no_grad;
    replace_data(tensor, tensor.to(device));
  }
}

}  // namespace shardine::detail
