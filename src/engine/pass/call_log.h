#pragma once

// Note [Other ways into a call]
// A backward learns from a hook on a call's outputs that it needs that unit. But a program may keep
// any tensor of the forward, as a hook or an auxiliary loss does, and drop the outputs. So the
// engine remembers which of autograd's nodes each recent call has made. Before a backward, the
// first of them that will run gets such a hook, unless it has one.

#include "compat/autograd.h"
#include "engine/pass/call.h"

#include <deque>
#include <functional>
#include <mutex>

namespace shardine::detail {

/// The recent calls that have made a graph. It keeps none alive. Any thread may use it.
class CallLog {
 public:
  /// The hook that tells the engine of a call that a backward has reached.
  using MakeHook = std::function<void()> (*)(const std::shared_ptr<Call>&, std::thread::id origin);

  /// On the call's thread, when one of its forwards has ended.
  void add(const std::shared_ptr<Call>& call, uint64_t label, std::thread::id origin);
  /// Between passes.
  void forget_old_calls();
  void hook_entries(const BackwardGraph& graph, MakeHook make_hook);

 private:
  static constexpr size_t kMostOldCalls = 4096;

  struct Record {
    NodeRange nodes;
    uint64_t label;
    std::thread::id origin;
    std::weak_ptr<Call> call;
    // To make it again, once it has gone with its outputs.
    std::weak_ptr<Unit> unit;
    std::vector<std::weak_ptr<Parameter>> used_on_demand;
    Call::Kind kind;
    std::thread::id thread;
    uint64_t begin;
    uint64_t end;
  };

  static std::shared_ptr<Call> call_of(Record& record);

  mutable std::mutex mutex_;
  std::deque<Record> records_;
};

}  // namespace shardine::detail
