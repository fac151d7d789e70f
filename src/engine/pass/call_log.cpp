#include "engine/pass/call_log.h"

namespace shardine::detail {

void CallLog::add(const std::shared_ptr<Call>& call, uint64_t label, std::thread::id origin) {
  const NodeRange nodes = nodes_since(call->first_node);
  if (nodes.first == nodes.end) {
    return;
  }
  const ParameterList& parameters = call->parameters;
  const auto own =
      call->lender ? 0 : std::min(std::ssize(parameters), std::ssize(call->unit->parameters));
  const std::scoped_lock lock(mutex_);
  records_.push_back({.nodes = nodes,
                      .label = label,
                      .origin = origin,
                      .call = call,
                      .unit = call->unit,
                      .used_on_demand = {parameters.begin() + own, parameters.end()},
                      .kind = call->kind,
                      .thread = call->thread,
                      .begin = call->begin,
                      .end = call->end});
}

void CallLog::forget_old_calls() {
  const std::scoped_lock lock(mutex_);
  while (records_.size() > kMostOldCalls) {
    records_.pop_front();
  }
}

std::shared_ptr<Call> CallLog::call_of(Record& record) {
  std::shared_ptr<Call> call = record.call.lock();
  std::shared_ptr<Unit> unit = record.unit.lock();
  if (call || !unit) {
    return call;
  }
  record.call = call = std::make_shared<Call>(std::move(unit), record.kind);
  for (const auto& used : record.used_on_demand) {
    if (auto parameter = used.lock()) {
      call->parameters.push_back(std::move(parameter));
    }
  }
  call->thread = record.thread;
  call->begin = record.begin;
  call->end = record.end;
  call->first_node = record.nodes.first;
  call->end_node = record.nodes.end;
  call->runs_left = 0;
  return call;
}

void CallLog::hook_entries(const BackwardGraph& graph, MakeHook make_hook) {
  const std::scoped_lock lock(mutex_);
  for (Record& record : records_) {
    graph.before_entering(record.nodes, record.label, [&] {
      const std::shared_ptr<Call> call = call_of(record);
      return call ? make_hook(call, record.origin) : nullptr;
    });
  }
}

}  // namespace shardine::detail
