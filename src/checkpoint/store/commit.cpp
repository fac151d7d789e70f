#include "checkpoint/store/commit.h"

#include "base/text.h"
#include "checkpoint/store/leftovers.h"
#include "checkpoint/store/tidy.h"

#include <c10/util/Exception.h>

namespace shardine::detail {
namespace {

Contents replaceable_contents(Store& store, const Path& target) {
  Contents contents = Contents::of(store, target);
  if (contents.has_files_of_others && !contents.has_checkpoint()) {
    throw Fault(target.string(), " exists and is not a checkpoint, so a save will not replace it. ",
                "Save to another path, such as a new folder inside it");
  }
  return contents;
}

}  // namespace

bool has_checkpoint(const Path& folder) {
  const Path path = expanded(folder);
  return Contents::of(store_of(path), path).has_checkpoint();
}

Staging::Staging(Store& store, const Path& target)
    : Staging(store, target, replaceable_contents(store, target)) {
  // This object is complete by now, so its destructor cleans up if any of this throws. Leftovers
  // go first, since the disk may be too full for both.
  now_ = surely_past();
  clean_up();
  const Contents contents = replaceable_contents(store_, target_);
  if (!contents.exists && stage_for_rename(store_, target_.parent_path(), id())) {
    folder_ = target_.parent_path() / partial_name(id());
  } else {
    stage_inside(contents);
  }
  now_ = store_.status(folder_ / kStartedMark).value_or(Store::Status()).modified;
  clean_up();
}

Staging::Staging(Store& store, Path target, const Contents& contents)
    : store_(store), target_(std::move(target)), claim_(Claim::after(contents.newest_id())) {
  const Contents::Staged* staged = contents.current_staged();
  access_ = store_.access_of(target_ / (staged != nullptr ? staging_name(staged->id) : "") /
                             kManifestName);
}

Staging::~Staging() {
  claim_.release();
  clean_up();
}

void Staging::clean_up() noexcept {
  try {
    remove_leftovers(store_, target_.parent_path(), now_, target_.filename());
    tidy(store_, target_, now_);
  } catch (const std::exception& error) {
    if (is_committed_) {
      TORCH_WARN(error_text("save", "the checkpoint is saved, but ", summary_of(error),
                            ". The next save tries again."));
    }
  }
}

void Staging::stage_inside(const Contents& contents) {
  folder_ = target_ / staging_name(id());
  leave_note(store_, target_, id(), /*is_folder_ours=*/!contents.exists);
  store_.make_folder(folder_, store_.access_of(target_));
  store_.put(folder_ / kStartedMark);  // a bucket has no empty folders for others to see
}

void Staging::commit(std::string_view manifest) {
  store_.write_all(folder_ / kManifestName, manifest, access_);
  if (folder_.parent_path() == target_ || !commit_by_rename()) {
    commit_by_mark();
  }
  is_committed_ = true;
}

bool Staging::commit_by_rename() {
  const Path beside = folder_;
  store_.remove(beside / kStartedMark);
  store_.sync(beside);
  if (store_.move(beside, target_) == Store::Move::kDone) {
    store_.sync(target_.parent_path());
    return true;
  }
  // Another job has saved there meanwhile, or the store renames only small folders.
  stage_inside(replaceable_contents(store_, target_));
  for (const std::string& name : store_.names_in(beside)) {
    if (store_.move(beside / name, folder_ / name) != Store::Move::kDone) {
      throw Fault("could not move ", (beside / name).string(), " to ", folder_.string());
    }
  }
  return false;
}

void Staging::commit_by_mark() {
  store_.sync(folder_);
  if (!store_.status(folder_ / kManifestName) || !store_.status(folder_ / kStartedMark)) {
    throw Fault(folder_.string(), " was removed during the save");
  }
  store_.write_all(folder_ / kCommittedMark, "");
  store_.sync(folder_);
}

void remove_checkpoint(Store& store, const Path& folder, const WriteId& id) {
  const Claim claim = Claim::right_after(id);
  const Path staging = folder / staging_name(claim.id());
  leave_note(store, folder, claim.id(), /*is_folder_ours=*/true);
  try {
    store.make_folder(staging, store.access_of(folder));
    store.make_folder(staging / kTrash, {});
    store.write_all(staging / kRemovedMark, "");
    tidy(store, folder, surely_past());
  } catch (const Fault&) {
    // Unless another job has removed or replaced it meanwhile.
    if (const Contents contents = Contents::of(store, folder);
        contents.exists && (contents.current_id() == claim.id() ||
                            (contents.has_checkpoint() && contents.current_id() == id))) {
      throw;
    }
  }
  store.remove(folder);
  remove_note(store, folder, claim.id());
}

void remove_checkpoint(const Path& folder) {
  const Path target = resolved(folder);
  const Contents contents = Contents::of(store_of(target), target);
  if (contents.has_checkpoint() || !contents.staged.empty()) {
    remove_checkpoint(store_of(target), target, contents.current_id());
  }
}

}  // namespace shardine::detail
