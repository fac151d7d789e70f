#include "engine/edits/late_edits.h"

#include "base/text.h"
#include "compat/autograd.h"

#include <shardine/error.h>

#include <algorithm>
#include <iostream>

namespace shardine::detail {
namespace {

std::string lost_edit_error(const std::string& title) {
  return error_text("forward", "the weight ", title, " was edited through `.data` in a recent ",
                    "forward, which on an accelerator shows too late to keep the edit. Edit the ",
                    "weight itself under no_grad, or edit the shard between steps.");
}

}  // namespace

LateEdits::~LateEdits() {
  try {
    await_reads();
    refuse_alone();
  } catch (const Error& error) {
    std::cerr << c10::str(error.what(), "\n");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device is gone already, as it may be at exit.
  }
}

void LateEdits::add(const ParameterList& parameters) {
  if (parameters.empty()) {
    return;
  }
  await_reads();
  std::vector<at::Tensor> copies;
  std::vector<ByteRows> rows;
  int64_t trained_minus_other_bytes = 0;
  for (const auto& parameter : parameters) {
    const bool gets_new_gradient = parameter->unsharded().tensor().requires_grad() &&
                                   parameter->syncs() && !parameter->gradient().has_unreduced() &&
                                   !parameter->spec().is_replicated();
    trained_minus_other_bytes +=
        parameter->storage().full_bytes().numel() * (gets_new_gradient ? 1 : -1);
    rows.push_back(ByteRows::of(copies.emplace_back(parameter->storage().full_bytes())));
    being_read_.insert(parameter);
  }
  // A gradient is there twice, once in its bucket.
  has_room_ = trained_minus_other_bytes > 0 && c10::GradMode::is_enabled() && !in_backward();
  streams_.wait(Role::kCopy, streams_.mark(Role::kCompute));
  const Streams::Scope scope(streams_, Role::kCopy);
  const std::vector<Checksum> after = start_checksums(rows);
  reads_.add(streams_.mark(Role::kCopy), std::move(copies));
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto& parameter = parameters[index];
    if (const std::optional<Checksum>& before = parameter->storage().entry()->checksum) {
      pending_.push_back({parameter->id(), parameter->title(), *before, after[index]});
    }
  }
}

void LateEdits::await_reads() {
  reads_.finish();
  being_read_.clear();
}

void LateEdits::make_room() {
  if (!has_room_) {
    await_reads();
  }
}

void LateEdits::await_reads_of(const ParameterList& parameters) {
  if (std::ranges::any_of(parameters,
                          [&](const auto& each) { return being_read_.contains(each); })) {
    await_reads();
  }
}

void LateEdits::await_reads_unless_kept() {
  if (!std::ranges::all_of(being_read_, [](const std::weak_ptr<Parameter>& each) {
        const auto parameter = each.lock();
        return parameter && parameter->unsharded().is_kept();
      })) {
    await_reads();
  }
}

void LateEdits::compare(bool waits) {
  for (; !pending_.empty(); pending_.pop_front()) {
    const auto& [id, title, before, after] = pending_.front();
    if (!waits && !(after.has_arrived() && before.has_arrived())) {
      return;
    }
    if (before.get() != after.get()) {
      found_.ids.push_back(id);
      found_.untold = found_.untold.empty() ? title : found_.untold;
    }
  }
}

bool LateEdits::has_found_any() {
  compare(/*waits=*/false);
  return !found_.ids.empty();
}

void LateEdits::settle(Communicator& communicator, const Site& site, Registry& registry) {
  compare(/*waits=*/true);
  std::set<uint64_t> ids;
  std::string untold;
  for (const Findings& theirs : communicator.compare(site, std::exchange(found_, {}))) {
    ids.insert(theirs.ids.begin(), theirs.ids.end());
    untold = untold.empty() ? theirs.untold : untold;
  }
  for (const auto& parameter : registry.living()) {
    if (ids.contains(parameter->id())) {
      parameter->use().hides_edits = {true, true};
    }
  }
  if (!untold.empty()) {
    communicator.refuse(lost_edit_error(untold));
  }
}

void LateEdits::refuse_alone() {
  compare(/*waits=*/true);
  if (!found_.untold.empty()) {
    throw Error(lost_edit_error(std::exchange(found_.untold, {})));
  }
}

}  // namespace shardine::detail
