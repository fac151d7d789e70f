#include "engine/pass/pass.h"

#include "compat/autograd.h"
#include "device/activity.h"
#include "engine/adoption.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace shardine::detail {
namespace {

constexpr const char* kWhyEvaluationIsCollective =
    " A forward without gradients is collective too, so that no rank reads weights that another is "
    "stepping. To evaluate on some ranks only, unshard every unit on all ranks first (in Python, "
    "model.unshard(recurse=True)), and reshard afterwards.";

struct Closing {
  bool has_edits = false;
  bool has_lost_edits = false;
  std::string message = {};

  static auto fields(auto& self) {
    return std::tie(self.has_edits, self.has_lost_edits, self.message);
  }
};

}  // namespace

Pass::Pass(PassContext& context, Kind kind, Site site, std::thread::id origin)
    : context_(context),
      kind_(kind),
      number_(++context.clock),
      site_(std::move(site)),
      shared_errors_(context.communicator.shared_errors()),
      threads_(std::make_shared<PassThreads>(origin)) {
  context_.edits.late().await_reads();
  context_.communicator.threads().begin_pass(site_,
                                             [threads = threads_] { return threads->admits(); });
}

void Pass::release_all() {
  for (const Calls* calls : {&running(), &walk_.reached()}) {
    for (const auto& call : *calls) {
      release(*call);
    }
  }
}

Pass::~Pass() {
  release_all();
  context_.edits.end_pass();
  context_.weights.end_pass();
  context_.communicator.transport().set_whereabouts("");
  context_.communicator.threads().end_pass();
  if (kind_ != Kind::kForward || !c10::GradMode::is_enabled()) {
    context_.pool.reset();
  }
}

void Pass::fail(std::string_view cause) noexcept {
  threads_->add(std::this_thread::get_id());  // any thread may find a backward abandoned
  if (context_.communicator.shared_errors() == shared_errors_) {
    release_all();  // it may have run out of memory
    Site serving = site_;
    serving.position +=
        c10::str(site_.position.empty() ? "" : ", ", "after its error (", cause, ")");
    context_.route.serve_after_failure(serving);
    context_.communicator.fail(site_, cause);
  }
  try {
    context_.weights.retain(context_.registry.living(), Retention::kNone);
    context_.route.abandon();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device itself has failed, and says so again at its next use.
  }
}

bool Pass::is_open(const Unit& root) const {
  const auto is_open_owner = [&](const auto& entry) {
    const auto owner = entry.lock();
    return owner && relies_on(owner->history.opened_in);
  };
  return relies_on(root.history.opened_in) ||
         (root.is_part() && std::ranges::all_of(root.owners, is_open_owner));
}

void Pass::open(const std::shared_ptr<Unit>& root, Refresh refresh) {
  const auto note_opening = [&](Unit& unit) {
    unit.history.opened_in = number_;
    if (unit.history.number == 0) {
      unit.history.number = ++context_.clock;
    }
  };
  if (is_open(*root)) {
    if (root->is_part()) {
      note_opening(*root);
    }
    return;
  }
  const std::string name = root->name;  // a refresh may rename it
  const ActivityScope checking(Activity::kCheck, name);
  refresh(/*is_local=*/false);
  const Units tree = tree_of(root);
  const ParameterList parameters = parameters_of(tree);
  Site site = site_;
  if (!running_.empty()) {
    site.topic += ", where it first calls unit '" + root->name + "'";
  }
  if (kind_ == Kind::kForward && !c10::GradMode::is_enabled()) {
    site.why_collective = kWhyEvaluationIsCollective;
  }
  const Buffers due = before_opening(root, parameters);
  uint64_t needs = c10::GradMode::is_enabled() ? 1 : 0;
  for (const auto& unit : tree) {
    needs += digest_of(*unit);
  }
  const Adoption adoption = agree_and_adopt(context_.communicator, context_.route, site, parameters,
                                            report_on(due), needs);
  for (const auto& parameter : adoption.added) {
    context_.registry.add(parameter);
    context_.on_new_parameter(parameter);
  }
  take_rank_0s_buffers(context_.communicator, site, due, adoption.buffer_reports);
  if (kind_ == Kind::kForward && running_.empty() && !root->is_open_ended &&
      context_.communicator.size() > 1) {
    context_.route.schedule().begin(adoption.schedule_key);
  }
  context_.weights.invalidate(parameters, adoption.keeps_retained);
  after_opening(tree, parameters, adoption.added);
  for (const auto& unit : tree) {
    note_opening(*unit);
  }
}

std::vector<std::string> Pass::close_and_settle(std::string message) {
  site_.position = "at its end";
  std::vector<Closing> closings =
      context_.route.close(site_, Closing{.has_edits = context_.edits.has_edits(),
                                          .has_lost_edits = context_.edits.late().has_found_any(),
                                          .message = std::move(message)});
  if (std::ranges::any_of(closings, &Closing::has_lost_edits)) {
    context_.edits.late().settle(context_.communicator, site_, context_.registry);
  }
  if (std::ranges::any_of(closings, &Closing::has_edits)) {
    context_.edits.settle(site_, /*merges_renorms=*/kind_ != Kind::kUnshard);
  }
  std::vector<std::string> messages;
  messages.reserve(closings.size());
  for (Closing& closing : closings) {
    messages.push_back(std::move(closing.message));
  }
  return messages;
}

void Pass::move_to(const Unit& unit) { move_to("at unit '" + unit.name + "'"); }

void Pass::move_to(std::string position) {
  site_.position = std::move(position);
  context_.communicator.transport().set_whereabouts(site_.text());
}

ParameterList Pass::next_in_forward(const Unit& unit) {
  const auto& listed = unit.controls.forward_prefetch;
  Units units;
  for (const auto& entry : listed.empty() ? std::vector{unit.history.next_in_forward} : listed) {
    if (auto next = entry.lock(); next && next->engine == unit.engine && is_open(*next)) {
      units.push_back(std::move(next));
    }
  }
  ParameterList parameters = units.size() == 1 ? units[0]->parameters : parameters_of(units);
  if (!listed.empty()) {
    context_.weights.retain(parameters, Retention::kThisPass);
  }
  return parameters;
}

void Pass::acquire(Call& call, const ParameterList& next) {
  const ActivityScope gathering(Activity::kGather, call.unit->name);
  move_to(*call.unit);
  context_.route.reducer().advance(site_);
  context_.edits.late().make_room();
  if (!context_.pool && !call.parameters.empty() && call.parameters[0]->device().is_cpu()) {
    context_.pool.emplace();
  }
  context_.weights.acquire(site_, call.parameters, next);
  call.is_acquired = true;
}

void Pass::release(Call& call) {
  if (std::exchange(call.is_acquired, false)) {
    call.has_lent = false;
    call.wake_all();
    if (kind_ == Kind::kBackward && !call.unit->controls.reshards_after_backward) {
      context_.weights.retain(call.parameters, Retention::kNextPass);
    }
    context_.weights.release(call.parameters);
  }
}

void Pass::prefetch(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  open(unit, refresh);
  const ActivityScope gathering(Activity::kGather, unit->name);
  context_.weights.retain(unit->parameters,
                          kind_ == Kind::kUnshard ? Retention::kNextPass : Retention::kThisPass);
  context_.route.reducer().advance(site_);
  context_.weights.acquire(site_, {}, unit->parameters);
}

void Pass::start(const std::shared_ptr<Call>& call, const ParameterList& next) {
  const std::thread::id thread = std::this_thread::get_id();
  threads_->add(thread);  // an invited thread may have to all-gather
  const auto remove = c10::make_scope_exit([&] { threads_->remove(thread); });
  acquire(*call, next);
  auto undo = c10::make_scope_exit([&] { release(*call); });
  const ActivityScope checking(Activity::kCheck, call->unit->name);
  context_.edits.watch(call->parameters);
  resume(call);
  undo.release();
}

void Pass::resume(const std::shared_ptr<Call>& call) {
  call->thread = std::this_thread::get_id();
  call->first_node = next_node_number();
  running_.push_back(call);
  threads_->add(call->thread);
}

void Pass::leave(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs,
                 const std::function<void()>& reached) {
  const ActivityScope checking(Activity::kCheck, call->unit->name);
  if (call->runs_left == 1) {
    context_.edits.inspect(call->parameters, call->editor());
  }
  call->ran_with_grad = call->ran_with_grad || c10::GradMode::is_enabled();
  call->copy_views(outputs);
  if (c10::GradMode::is_enabled() && std::ranges::any_of(outputs, has_hidden_graph)) {
    context_.kept.keep_readable(*call);
  }
  const uint64_t label = digest_of(*call->unit);
  call->hook_outputs(outputs, label, reached);
  after_forward(*call);
  --call->runs_left;
  stop(call);
  if (c10::GradMode::is_enabled()) {
    context_.calls.add(call, label, threads_->origin());
  }
}

void Pass::leave_by_error(const std::shared_ptr<Call>& call) {
  // A list that has run before still has the edits of that forward to collect.
  if (call->end == 0) {
    call->runs_left = 0;
  }
  stop(call);
}

void Pass::stop(const std::shared_ptr<Call>& call) {
  std::erase(running_, call);
  threads_->remove(call->thread);
  call->end = ++context_.clock;
  if (call->runs_left == 0) {
    release(*call);
  }
  if (!running_.empty()) {
    move_to(*running_.back()->unit);
  }
}

void Pass::note_gradient(Parameter& parameter) {
  hide_stand_ins({parameter.shared_from_this()}, /*has_grown=*/true);
}

ParameterList Pass::acquire_for_user(const std::shared_ptr<Unit>& root, const Units& units,
                                     Refresh refresh) {
  open(root, refresh);
  const ActivityScope gathering(Activity::kGather, root->name);
  ParameterList parameters = parameters_of(units);
  context_.route.reducer().advance(site_);
  context_.weights.acquire(site_, parameters, {});
  auto undo = c10::make_scope_exit([&] { context_.weights.release(parameters); });
  context_.edits.watch(parameters);
  undo.release();
  return parameters;
}

void Pass::unshard_for_call(const std::shared_ptr<Unit>& root, const Units& units,
                            Refresh refresh) {
  // The caller's backward will need them too. A backward has no caller, and all-gathers by itself.
  if (running_.empty()) {
    return;
  }
  const std::thread::id thread = std::this_thread::get_id();
  const auto own = std::ranges::find(running_.rbegin(), running_.rend(), thread, &Call::thread);
  const std::shared_ptr<Call> caller = own != running_.rend() ? *own : running_.front();
  threads_->add(thread);  // an invited thread may have to all-gather
  const auto remove = c10::make_scope_exit([&] { threads_->remove(thread); });
  const ParameterList parameters = acquire_for_user(root, units, refresh);
  std::ranges::copy(parameters, std::back_inserter(caller->parameters));
  note_use(parameters, ++context_.clock);
}

void Pass::reshard(const Units& units) {
  const auto release = c10::make_scope_exit([&] {
    for (const auto& unit : units) {
      const ParameterList parameters = unit->unsharded.value_or(ParameterList());
      context_.kept.reshard(*unit);
      for (const auto& parameter : parameters) {
        if (kind_ != Kind::kBackward) {  // a backward does this when it ends
          parameter->binding().expect_no_gradients();
        }
      }
    }
  });
  for (const auto& unit : units) {
    context_.edits.inspect(unit->unsharded.value_or(ParameterList()), Editor::kUser);
  }
}

}  // namespace shardine::detail
