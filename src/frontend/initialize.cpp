// `Sharded::initialize`.

#include "device/memory.h"
#include "engine/engine.h"
#include "frontend/distribute.h"

#include <shardine/sharded.h>

#include <c10/util/ScopeExit.h>

#include <unordered_set>

namespace shardine {
namespace detail {
namespace {

class Initializer {
 public:
  Initializer(Group group, const std::function<void(torch::nn::Module&)>& function)
      : group_(std::move(group)), function_(function) {}

  /// The module gets copies in the dtype of the shards, whatever it computes in.
  void visit_unit(torch::nn::Module& module, const Unit& unit) {
    ParameterList lent;
    const auto take_back = c10::make_scope_exit([&] {
      for (const auto& parameter : lent) {
        parameter->unsharded().give_back();
        lent_.erase(parameter.get());
      }
    });
    for (const auto& parameter : unit.parameters) {
      if (lent_.insert(parameter.get()).second) {
        parameter->unsharded().borrow(
            Shard(parameter->storage().shard(), parameter->spec(), group_).whole());
        lent.push_back(parameter);
      }
    }
    visit(module);
    for (const auto& parameter : lent) {
      const at::Tensor full = group_.broadcast(parameter->unsharded().tensor().detach());
      if (full.sizes() != parameter->spec().shape()) {
        throw Error(error_text("shard", "initialize has changed the shape of the weight ",
                               parameter->title(), ". Write to it in place."));
      }
      parameter->storage().shard().copy_(parameter->spec().shard_of(full));
    }
  }

 private:
  void visit(torch::nn::Module& module) {
    group_.communicator().prepare(sharding_site(), [&] { function_(module); });
    for (const auto& child : module.children()) {
      const auto* marker = dynamic_cast<const UnitModule*>(child.get());
      marker != nullptr ? visit_unit(marker->inner(), *marker->unit) : visit(*child);
    }
  }

  Group group_;
  const std::function<void(torch::nn::Module&)>& function_;
  std::unordered_set<const Parameter*> lent_;
};

}  // namespace
}  // namespace detail

void ShardedModel::initialize_each(torch::nn::Module& module,
                                   const std::function<void(torch::nn::Module&)>& function) const {
  reshard();
  root()->engine->await_streams();
  const c10::NoGradGuard no_grad;
  detail::Initializer(group(), function).visit_unit(module, *root());
  std::vector<detail::NamedTensor> buffers;
  for (const auto& item : module.named_buffers()) {
    buffers.push_back({item.key(), item.value()});
  }
  detail::share_buffers(group(), buffers, at::kCPU);
}

}  // namespace shardine
