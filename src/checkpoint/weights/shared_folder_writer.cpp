#include "checkpoint/weights/shared_folder_writer.h"

#include <c10/util/ScopeExit.h>

namespace shardine::detail {

SharedFolderWriter::SharedFolderWriter(const Group& group, const std::string& operation,
                                       const Path& folder, const Patterns& superseded,
                                       const std::optional<Path>& beside)
    : stages_(group, operation.c_str(), folder, "Nothing earlier is lost."),
      known_errors_(group.communicator().shared_errors()) {
  stages_.run([&] {
    if (stages_.rank() != 0) {
      return;
    }
    try {
      writer_.emplace(folder, superseded, beside);
    } catch (const SystemFault& fault) {
      if (fault.error() != ENOENT) {
        throw;
      }
      // Another job that limits its checkpoints has removed the folder before it was marked in use.
      writer_.emplace(folder, superseded, beside);
    }
  });
  path_ = stages_.share_folder(folder, writer_ ? writer_->path() : Path());
}

void SharedFolderWriter::commit(const Patterns& superseded) {
  const auto clean_up = c10::make_scope_exit([&] { writer_.reset(); });
  stages_.run([] {});  // all have written
  stages_.run([&] {
    if (writer_) {
      writer_->commit(superseded);
      writer_.reset();
    }
  });
}

void SharedFolderWriter::fail(std::string_view cause) {
  Communicator& communicator = stages_.group().communicator();
  if (communicator.shared_errors() == known_errors_) {
    communicator.fail(stages_.site(), cause);
  }
  writer_.reset();
}

}  // namespace shardine::detail
