#include "engine/pass/call.h"

#include "compat/autograd.h"

namespace shardine::detail {

bool Call::shares_storage_with(const at::Tensor& tensor) {
  for (; listed_ < parameters.size(); ++listed_) {
    storages_.insert(parameters[listed_]->unsharded().storage().unsafeGetStorageImpl());
  }
  return (tensor.has_storage() && storages_.contains(tensor.storage().unsafeGetStorageImpl())) ||
         (lender && lender->shares_storage_with(tensor));
}

void Call::copy_views(std::span<at::Tensor> outputs) {
  for (at::Tensor& output : outputs) {
    if (shares_storage_with(output)) {
      output = output.clone();
    }
  }
}

void Call::hook_outputs(std::span<const at::Tensor> outputs, uint64_t label,
                        const std::function<void()>& reached) {
  end_node = next_node_number();
  for (const at::Tensor& output : outputs) {
    has_backward = before_backward_of(output, first_node, label, reached) || has_backward;
  }
}

void Call::pause() {
  for (; ever_paused_ < parameters.size(); ++ever_paused_) {
    awake_.push_back(parameters[ever_paused_].get());
  }
  for (Parameter* parameter : std::exchange(awake_, {})) {
    parameter->unsharded().pause();
    asleep_.insert(parameter);
  }
}

void Call::wake(const ParameterList& some) {
  for (const auto& parameter : some) {
    if (const auto found = asleep_.find(parameter.get()); found != asleep_.end()) {
      asleep_.erase(found);
      awake_.push_back(parameter.get());
      parameter->unsharded().resume();
    }
  }
}

void Call::wake_all() {
  for (Parameter* parameter : std::exchange(asleep_, {})) {
    parameter->unsharded().resume();
  }
}

}  // namespace shardine::detail
