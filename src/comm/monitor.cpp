#include "comm/monitor.h"

namespace shardine::detail {

void Monitor::note_progress() {}

bool Monitor::is_lost() const { return false; }

std::shared_ptr<void> Monitor::on_loss(std::function<void()> /*abort*/) { return nullptr; }

}  // namespace shardine::detail
