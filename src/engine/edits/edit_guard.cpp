#include "engine/edits/edit_guard.h"

#include "device/checksum.h"
#include "engine/edits/renorm.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// It makes the host wait for the device.
Edit edit_of(const Parameter& parameter) {
  return {.title = parameter.title(), .checksum = checksum_of(parameter.storage().full_bytes())};
}

/// Where the checksum of each tensor of bytes goes.
using ChecksumOrders = std::vector<std::pair<std::optional<Checksum>*, at::Tensor>>;

void fill_checksums(const ChecksumOrders& orders) {
  std::vector<std::optional<Checksum>*> on_device;
  std::vector<ByteRows> rows;
  for (const auto& [checksum, bytes] : orders) {
    if (bytes.is_cpu()) {
      checksum->emplace(checksum_of(bytes));
    } else {
      on_device.push_back(checksum);
      rows.push_back(ByteRows::of(bytes));
    }
  }
  const std::vector<Checksum> checksums = start_checksums(rows);
  for (size_t index = 0; index < checksums.size(); ++index) {
    *on_device[index] = checksums[index];
  }
}

}  // namespace

void EditGuard::watch(const ParameterList& parameters) {
  late_.await_reads_of(parameters);
  ChecksumOrders orders;
  for (const auto& parameter : parameters) {
    if (StoreEntry& entry = *parameter->storage().entry();
        entry.is_current_copy && !entry.checksum) {
      entry.is_checked_in_backward = true;
      orders.emplace_back(&entry.checksum, entry.memory);
    }
  }
  fill_checksums(orders);
}

void EditGuard::watch_shards(const ParameterList& parameters) {
  ChecksumOrders orders;
  for (const auto& parameter : parameters) {
    if (const ParameterStorage& storage = parameter->storage();
        !storage.is_alias() && !storage.entry()->shard_checksum) {
      orders.emplace_back(&storage.entry()->shard_checksum, storage.shard_bytes());
    }
  }
  fill_checksums(orders);
}

void EditGuard::refuse_written_shards(const Site& site, const ParameterList& edited) {
  std::string written;
  for (const auto& parameter : edited) {
    const auto before = shards_at_unshard_.find(parameter->id());
    if (written.empty() && before != shards_at_unshard_.end() &&
        before->second.get() != checksum_of(parameter->storage().shard_bytes())) {
      written = parameter->title();
    }
  }
  for (const std::string& title : communicator_.compare(site, written)) {
    if (!title.empty()) {
      communicator_.refuse(error_text(
          site.operation, "the weight ", title, " was edited after unshard(), and its shard was ",
          "written too, as by an optimizer step. The edit is dropped, since it would undo that. ",
          "Call reshard() before the step, and unshard() after it."));
    }
  }
}

void EditGuard::inspect(const ParameterList& parameters, Editor editor) {
  weights_.expect_writes(parameters);
  ParameterList later;
  for (const auto& parameter : parameters) {
    if (!parameter->storage().holds_values() && editor != Editor::kRecomputation &&
        parameter->unsharded().shows_an_edit()) {
      throw Error(error_text("forward", "the weight ", parameter->title(), " was written while it ",
                             "was unsharded, and an edit of a tensor subclass cannot reach its ",
                             "shard. Edit it, and step, while it is sharded."));
    }
    parameter->unsharded().absorb_edits();
    StoreEntry* entry = parameter->storage().entry();
    if (entry != nullptr && editor == Editor::kUser) {
      if (std::optional<Checksum> before = std::exchange(entry->shard_checksum, std::nullopt)) {
        shards_at_unshard_.insert_or_assign(parameter->id(), std::move(*before));
      }
    }
    if (entry == nullptr || !entry->checksum) {
      continue;
    }
    std::optional<bool>& hides_edits =
        parameter->use().hides_edits.at(c10::GradMode::is_enabled() ? 1 : 0);
    const bool is_expected = editor == Editor::kUser || parameter->unsharded().shows_an_edit() ||
                             edited_copies_.contains(parameter->id());
    if (!parameter->device().is_cpu() && !is_expected && hides_edits == false) {
      later.push_back(parameter);
      continue;
    }
    const bool is_edited = checksum_of(entry->memory) != entry->checksum->get();
    if (!is_expected) {
      hides_edits = is_edited || hides_edits == true;
    }
    set_edited(parameter, is_edited);
  }
  late_.add(later);
  const auto is_shared = [](const auto& each) { return each->unsharded().acquisitions() > 1; };
  if (editor == Editor::kForward && std::ranges::any_of(later, is_shared)) {
    late_.await_reads();  // the forward around this one may edit it next
  }
}

void EditGuard::set_edited(const std::shared_ptr<Parameter>& parameter, bool is_edited) {
  if (is_edited && edited_copies_.emplace(parameter->id(), parameter).second) {
    parameter->unsharded().acquire();
    parameter->unsharded().pause();
  } else if (!is_edited && edited_copies_.erase(parameter->id()) > 0) {
    parameter->unsharded().resume();
    weights_.release({parameter});
  }
}

Edits EditGuard::inspect_replicas(const ParameterList& parameters) {
  Edits edits;
  for (const auto& parameter : parameters) {
    parameter->unsharded().absorb_assignment();
    if (!parameter->storage().is_alias() || communicator_.size() == 1) {
      continue;
    }
    const bool shows_an_edit = parameter->unsharded().shows_an_edit();
    if (parameter->options().is_renormed) {
      if (shows_an_edit) {
        edited_in_place_.push_back(parameter);
      }
    } else if (shows_an_edit ||
               (parameter->spec().shape().empty() && parameter->device().is_cpu())) {
      edits.push_back(edit_of(*parameter));
    }
  }
  return edits;
}

void EditGuard::refuse_differences(const Site& site, const std::vector<Edits>& by_rank) const {
  for (size_t rank = 1; rank < by_rank.size(); ++rank) {
    if (by_rank[rank] != by_rank[0]) {
      const auto [first, theirs] = std::ranges::mismatch(by_rank[0], by_rank[rank]);
      communicator_.refuse(error_text(
          site.operation, "the weight ", first != by_rank[0].end() ? first->title : theirs->title,
          " was edited in ", site.topic, ", and rank 0 and rank ", rank,
          " left different values in it. Make the same edit on every rank, or edit the shard "
          "between steps."));
    }
  }
}

bool EditGuard::has_edits() {
  late_.await_reads_unless_kept();
  std::ranges::copy(weights_.written(), std::back_inserter(edited_in_place_));
  return !edited_copies_.empty() || !edited_in_place_.empty();
}

void EditGuard::settle(const Site& site, bool merges_renorms) {
  ParameterList edited = std::exchange(edited_in_place_, {});
  for (const auto& [id, parameter] : edited_copies_) {
    edited.push_back(parameter);
  }
  std::ranges::sort(edited, {}, &Parameter::id);
  refuse_written_shards(site, edited);
  if (merges_renorms) {
    for (const auto& parameter : merge_renormed_rows(communicator_, site, registry_, edited)) {
      set_edited(parameter, false);
      weights_.publish(*parameter);
      weights_.invalidate({parameter});  // it lacks the rows that other ranks have renormed
    }
  }
  Edits own;
  for (const auto& parameter : edited) {
    own.push_back(edit_of(*parameter));
  }
  refuse_differences(site, communicator_.agree(site, own));
  for (const auto& parameter : edited) {
    parameter->storage().copy_edit_to_shard();
    parameter->storage().entry()->checksum.reset();
    weights_.publish(*parameter);
    set_edited(parameter, false);
  }
  communicator_.agree(site);  // every owner has written before any rank reads
}

void EditGuard::end_pass() {
  edited_in_place_.clear();
  shards_at_unshard_.clear();
  for (const auto& [id, parameter] : std::exchange(edited_copies_, {})) {
    parameter->unsharded().resume();
    weights_.release({parameter});
    weights_.invalidate({parameter});
  }
}

void EditGuard::follow_written_shard(const std::shared_ptr<Parameter>& parameter) {
  if (parameter->unsharded().shows_an_edit()) {
    weights_.invalidate({parameter});
    weights_.publish(*parameter);
    parameter->unsharded().expect_no_edit();
  }
}

}  // namespace shardine::detail
