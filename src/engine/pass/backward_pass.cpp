#include "engine/pass/backward_pass.h"

#include "comm/lost_batch.h"
#include "compat/autograd.h"
#include "compat/leaves.h"
#include "device/activity.h"

#include <algorithm>
#include <limits>

namespace shardine::detail {

/// Parameters by id.
struct BackwardPass::Report {
  std::vector<uint64_t> late = {};
  std::vector<uint64_t> unsynced = {};
  BufferReports buffers = {};

  static auto fields(auto& self) { return std::tie(self.late, self.unsynced, self.buffers); }
};

BackwardPass::BackwardPass(PassContext& context, std::thread::id origin)
    : Pass(context, Kind::kBackward,
           {.operation = "backward", .topic = "a backward", .kind = Site::Kind::kGradients},
           origin),
      is_over_(in_backward() ? watch_running_backward() : nullptr) {
  add_to(Count::kBackwards);
  context.last_backward = number();
}

BackwardPass::~BackwardPass() {
  for (const auto& call : kept_) {
    release(*call);
  }
  context().kept.end_backward(living_);
  context().route.end_backward();
}

void BackwardPass::fail(std::string_view cause) noexcept {
  early_.note_failure();
  for (const auto& parameter : living_) {
    GradientState& gradient = parameter->gradient();
    try {
      gradient.discard_reduced();
      parameter->syncs() ? gradient.discard() : gradient.show_stand_in();
    } catch (const std::exception&) {
      gradient.discard();  // without a stand-in, `zero_grad` could not reach it
    }
  }
  Pass::fail(cause);
}

void BackwardPass::begin() {
  const ActivityScope checking(Activity::kCheck, "backward");
  const std::thread::id origin = threads().origin();
  const bool knows_threads = context().communicator.size() == 1 && origin != std::thread::id();
  ParameterList own = context().registry.living();
  std::erase_if(own, [&](const auto& parameter) {
    const std::thread::id thread = parameter->use().thread;
    return knows_threads && thread != origin && thread != std::thread::id() &&
           foreign_.emplace(parameter->id(), parameter).second;
  });
  take_part(own);
  EarlySteps::check_options(living_);
  order_.agree(context().communicator, context().route, site(), living_);
  acquire_kept_units();
}

void BackwardPass::take_part(const ParameterList& parameters) {
  living_.insert(living_.end(), parameters.begin(), parameters.end());
  for (const auto& parameter : parameters) {
    parameter->binding().expect_gradients();
    parameter->unsharded().follow_handle();
    remove_stale_edge(parameter->unsharded().tensor(), parameter->binding().handle());
    context().edits.follow_written_shard(parameter);
  }
  has_accumulated_ = !hide_stand_ins(parameters).empty() || has_accumulated_;
  // A reduction on another stream may be adding to a `.grad` that a penalty on the shard adds to.
  for (const auto& parameter : parameters) {
    if (const at::Tensor& handle = parameter->binding().handle();
        !parameter->device().is_cpu() && handle.grad().defined() && !is_accumulating_into(handle)) {
      hooks_.push_back(before_gradient_of(handle, context().await_reductions));
    }
  }
}

void BackwardPass::take_part_if_foreign(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    if (foreign_.erase(parameter->id()) > 0) {
      take_part({parameter});
    }
  }
}

// Acquired from the start, these also serve tensors that left their forward as no output. None is
// all-gathered for that: it may be of a model that another rank has freed by now.
void BackwardPass::acquire_kept_units() {
  const auto is_foreign = [&](const auto& parameter) { return foreign_.contains(parameter->id()); };
  for (const auto& unit : context().kept.kept_for_backward()) {
    if (std::ranges::none_of(unit->parameters, is_foreign)) {
      const auto& call = kept_.emplace_back(std::make_shared<Call>(unit, Call::Kind::kInner));
      unit->history.call_in_backward = call;
      acquire(*call, {});
    }
  }
  std::ranges::sort(kept_, {}, [](const auto& call) { return call->unit->history.kept_since; });
}

void BackwardPass::release_kept_since(uint64_t time) {
  for (; !kept_.empty() && kept_.back()->unit->history.kept_since >= time; kept_.pop_back()) {
    Call& call = *kept_.back();
    walk().inspect_borrowed(call);
    release(call);
    context().weights.stop_keeping(call.parameters, Residency::kKeptForBackward);
  }
}

bool BackwardPass::awaits_end_of(const Call& call) const {
  return context().route.reduces_in_buckets() && call.kind == Call::Kind::kInner &&
         call.unit->modules == 1 && call.next_in_backward.expired() &&
         call.thread == threads().origin() && !c10::GradMode::is_enabled();
}

void BackwardPass::note_end_of(const std::shared_ptr<Call>& call) {
  ended_ = call;
  finish_ended_call();
}

void BackwardPass::finish_ended_call() {
  if (!ended_ || std::ranges::any_of(ended_->parameters,
                                     [&](const auto& each) { return order_.awaits(*each); })) {
    return;
  }
  const std::shared_ptr<Call> call = std::exchange(ended_, nullptr);
  walk().inspect_borrowed(*call);
  release(*call);
  release_kept_since(call->begin);
  offer_complete(call->begin);
  Call nothing(call->unit, call->kind, call);
  acquire(nothing, {});  // frees and posts
  early_.deliver_summed();
}

void BackwardPass::before_reaching(const Call& call) {
  take_part_if_foreign(call.parameters);
  early_.check_read(call.parameters);
  early_.deliver_summed();
  if (context().route.reduces_in_buckets() && call.thread == threads().origin()) {
    release_kept_since(call.end);
  }
  offer_complete(call.unit->history.last_end);
}

void BackwardPass::after_opening(const Units& /*tree*/, const ParameterList& /*parameters*/,
                                 const ParameterList& added) {
  living_.insert(living_.end(), added.begin(), added.end());
}

std::shared_ptr<Call> BackwardPass::enter(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  open(unit, refresh);
  early_.check_read(unit->parameters);
  auto call = std::make_shared<Call>(unit, Call::Kind::kRecomputation, lender_for(*unit));
  call->begin = ++context().clock;
  const auto reached = unit->history.call_in_backward.lock();
  start(call, {});
  if (unit->recomputes && !(reached && reached->is_acquired)) {
    // It runs inside the recomputation of a unit around it, and its own backward is still to come.
    context().weights.retain(call->parameters, Retention::kThisPass);
  }
  return call;
}

std::shared_ptr<Call> BackwardPass::lender_for(const Unit& unit) {
  auto lender = unit.history.call_in_backward.lock();
  if (unit.modules == 1 || !lender || !lender->is_acquired) {
    return nullptr;
  }
  if (!std::exchange(lender->has_lent, true)) {
    context().edits.watch(lender->parameters);
  }
  return lender;
}

void BackwardPass::note_gradient(Parameter& parameter) {
  if (foreign_.contains(parameter.id())) {
    Pass::note_gradient(parameter);
    take_part_if_foreign({parameter.shared_from_this()});
  }
  order_.note_arrival(parameter);
  if (!parameter.syncs() || parameter.gradient().has_set_aside()) {
    parameter.gradient().set_aside();  // or the whole model's would exist in two dtypes
  }
  if (order_.is_foreseen()) {
    offer_complete(std::numeric_limits<uint64_t>::max());
    context().route.reducer().poll(site());
  }
  finish_ended_call();
}

void BackwardPass::offer_complete(uint64_t time) {
  while (const auto parameter = order_.take_complete(time)) {
    early_.note_offer(*parameter);
    offer(*parameter);
  }
}

void BackwardPass::offer(Parameter& parameter) {
  const Layout& layout = parameter.storage().reduce_layout();
  GradientState& gradient = parameter.gradient();
  gradient.check_shard();
  gradient.take_over();
  if (!parameter.defers_all_reduce()) {
    gradient.restore_partial();
  }
  context().route.reducer().offer(
      {.spec = parameter.spec(),
       .dtype = layout.dtype,
       .device = layout.device,
       .scale = parameter.gradient_scale(),
       .gradient =
           gradient.packed(context().route.reduces_in_buckets() ? gradient.take_unreduced_as_it_is()
                                                                : gradient.take_unreduced()),
       .target = [of = parameter.shared_from_this()] { return of->gradient().reduced_target(); },
       .unit = parameter.unit_name()});
}

ParameterList BackwardPass::finish() {
  walk().inspect_borrowed();
  // Autograd joins the streams of leaves, but an unsharded parameter has an edge to its handle.
  for (const auto& parameter : living_) {
    parameter->gradient().take_over();
  }
  release_kept_since(0);
  // The root's weights make room for the bucket of its gradients.
  release_all();
  context().edits.late().await_reads();
  context().route.free_unused();
  early_.deliver_summed();
  offer_complete(0);
  close_with_latecomers();
  early_.check_no_late_gradient();
  show_stand_ins(living_);
  return living_;
}

void BackwardPass::close_with_latecomers() {
  Report own;
  for (const auto& parameter : living_) {
    if (!parameter->syncs()) {
      own.unsynced.push_back(parameter->id());
      parameter->gradient().set_aside();
    } else if (parameter->gradient().has_unreduced()) {
      own.late.push_back(parameter->id());
    }
  }
  const Buffers due = context().buffers.take_due();
  own.buffers = report_on(due);
  const std::vector<Report> reports = close(own);
  reduce_latecomers(reports);
  std::vector<BufferReports> buffers(reports.size());
  std::ranges::transform(reports, buffers.begin(), &Report::buffers);
  take_rank_0s_buffers(context().communicator, site(), due, buffers);
}

void BackwardPass::reduce_latecomers(const std::vector<Report>& reports) {
  std::set<uint64_t> late;
  for (const Report& report : reports) {
    late.insert(report.late.begin(), report.late.end());
  }
  if (late.empty()) {
    return;
  }
  refuse_different_sync(reports, late);
  ParameterList latecomers;
  for (const uint64_t id : late) {
    latecomers.push_back(context().registry.at(id));
  }
  context().route.expect_latecomers(latecomers);
  for (const auto& parameter : latecomers) {
    offer(*parameter);
  }
  context().route.close(site());
}

void BackwardPass::refuse_different_sync(const std::vector<Report>& reports,
                                         const std::set<uint64_t>& late) {
  Communicator& communicator = context().communicator;
  std::vector<int> without_sync;
  uint64_t id = 0;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const std::vector<uint64_t>& unsynced = reports[rank].unsynced;
    const auto found =
        std::ranges::find_if(unsynced, [&](auto each) { return late.contains(each); });
    if (found != unsynced.end()) {
      id = without_sync.empty() ? *found : id;
      without_sync.push_back(rank);
    }
  }
  if (without_sync.empty()) {
    return;
  }
  // This rank ends a batch of several micro-batches, and those ranks have begun the next.
  if (has_accumulated_ && std::ranges::count(without_sync, communicator.rank()) == 0) {
    communicator.lost_batch().lose_next_forward(without_sync);
  }
  communicator.refuse(error_text(
      "backward", "ranks disagree: rank ", without_sync[0], " has gradient sync off for ",
      context().registry.at(id)->title(),
      ", and another has it on. Set it, and set_requires_all_reduce, alike on every rank. ",
      "If it is, that rank has left a batch between two micro-batches; see its output."));
}

}  // namespace shardine::detail
