#include "engine/pass/reduction_order.h"

#include "compat/autograd.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// Digests of a rank's two orders.
struct OrderReport {
  uint64_t by_use = 0;
  uint64_t by_arrival = 0;

  bool operator==(const OrderReport&) const = default;
  static auto fields(auto& self) { return std::tie(self.by_use, self.by_arrival); }
};

/// Those whose gradients are to be reduced.
ParameterList in_reverse_order_of_use(const ParameterList& parameters) {
  ParameterList order(parameters.rbegin(), parameters.rend());
  std::erase_if(order, [](const auto& parameter) {
    return !parameter->syncs() || !parameter->unsharded().tensor().requires_grad();
  });
  std::ranges::stable_sort(order, std::greater(),
                           [](const auto& each) { return each->use().first; });
  return order;
}

/// Those that get no gradient come last. Empty if the running backward cannot be foreseen.
ParameterList in_order_of_arrival(const ParameterList& parameters) {
  const auto arrivals = foresee_gradients();
  std::vector<std::pair<std::optional<uint64_t>, size_t>> turns;
  for (size_t index = 0; !arrivals.empty() && index < parameters.size(); ++index) {
    const auto found = arrivals.find(parameters[index]->unsharded().tensor().unsafeGetTensorImpl());
    turns.emplace_back(found != arrivals.end() ? std::optional(found->second) : std::nullopt,
                       index);
  }
  std::ranges::sort(turns, std::greater());
  ParameterList order;
  order.reserve(turns.size());
  for (const auto& [arrival, index] : turns) {
    order.push_back(parameters[index]);
  }
  return order;
}

std::vector<uint64_t> ids_of(const ParameterList& parameters) {
  std::vector<uint64_t> ids(parameters.size());
  std::ranges::transform(parameters, ids.begin(), &Parameter::id);
  return ids;
}

/// Collective: those that every rank has in its list, in rank 0's order.
ParameterList common_to_all(Communicator& communicator, const Site& site,
                            const ParameterList& parameters) {
  std::vector<std::vector<uint64_t>> lists = communicator.agree(site, ids_of(parameters));
  std::vector<uint64_t> ids = lists[0];
  for (std::vector<uint64_t>& list : lists) {
    std::ranges::sort(list);
    std::erase_if(ids, [&](uint64_t id) { return !std::ranges::binary_search(list, id); });
  }
  ParameterList by_id = parameters;
  std::ranges::sort(by_id, {}, &Parameter::id);
  ParameterList common;
  for (const uint64_t id : ids) {
    common.push_back(*std::ranges::lower_bound(by_id, id, {}, &Parameter::id));
  }
  return common;
}

}  // namespace

void ReductionOrder::agree(Communicator& communicator, Route& route, const Site& site,
                           const ParameterList& living) {
  ParameterList order = in_reverse_order_of_use(living);
  if (std::ranges::any_of(order, &Parameter::steps_in_backward)) {
    coming_ = foresee_gradients();
  }
  ParameterList foreseen =
      !coming_ && route.can_reduce_singly(living) ? in_order_of_arrival(order) : ParameterList();
  const OrderReport own{.by_use = hash_of(serialize(ids_of(order))),
                        .by_arrival = hash_of(serialize(ids_of(foreseen)))};
  const std::vector<OrderReport> reports = route.open_backward(site, living, own);
  const bool ranks_differ =
      std::ranges::count(reports, own.by_use, &OrderReport::by_use) != std::ssize(reports);
  is_foreseen_ = !foreseen.empty() && std::ranges::count(reports, own) == std::ssize(reports);
  if (is_foreseen_) {
    order = std::move(foreseen);
  } else if (ranks_differ) {
    // They have run different units, or a garbage collector has freed an old model on some only.
    order = common_to_all(communicator, site, order);
  }
  route.begin_reductions(order);
  waiting_.assign(order.begin(), order.end());
  for (const auto& parameter : order) {
    // One that this rank has skipped would hold up those after it.
    if (is_foreseen_ || !ranks_differ || parameter->use().first >= parameter->use().offered) {
      awaited_.insert(parameter.get());
    }
  }
}

std::shared_ptr<Parameter> ReductionOrder::take_complete(uint64_t time) {
  if (waiting_.empty()) {
    return nullptr;
  }
  Parameter& first = *waiting_.front();
  const bool is_awaited = awaited_.contains(&first);
  const bool may_be_used = first.use().first < time;
  if (may_be_used && is_awaited) {
    return nullptr;
  }
  // After several forwards, the backward passes a parameter more than once.
  if (coming_ && time > 0 &&
      (is_awaited ? coming_->contains(first.unsharded().tensor().unsafeGetTensorImpl())
                  : may_be_used && first.gradient().has_unreduced())) {
    return nullptr;
  }
  std::shared_ptr<Parameter> next = std::move(waiting_.front());
  waiting_.pop_front();
  return next;
}

}  // namespace shardine::detail
