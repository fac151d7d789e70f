#include "checkpoint/store/claim.h"

#include "base/text.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iomanip>
#include <mutex>
#include <set>

namespace shardine::detail {
namespace {

constexpr size_t kTimeDigits = 14;
constexpr size_t kHostDigits = 8;
constexpr size_t kProcessDigits = 6;

std::string last_digits(uint64_t number, size_t digits) {
  return c10::str(std::hex, std::setfill('0'), std::setw(16), number).substr(16 - digits);
}

std::string first_line(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// The same in just those processes that see each other's process ids.
std::string host_digits() {
  utsname system{};
  ::uname(&system);
  std::error_code error;
  const Path processes = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return last_digits(hash_of(c10::str(first_line("/proc/sys/kernel/random/boot_id"),
                                      system.nodename, processes, error ? ::getpid() : 0)),
                     kHostDigits);
}

uint64_t time_in(const WriteId& id) {
  return id.empty() ? 0 : std::stoull(id.substr(0, kTimeDigits), nullptr, 16);
}

struct LiveIds {
  std::mutex mutex;
  std::set<WriteId> ids;
};

LiveIds& live_ids() {
  static auto* const live = new LiveIds();  // a save may still use it at exit
  return *live;
}

}  // namespace

Claim::Claim(uint64_t microseconds) {
  const std::string writer = host_digits() + last_digits(::getpid(), kProcessDigits);
  const std::scoped_lock lock(live_ids().mutex);
  do {
    id_ = last_digits(microseconds++, kTimeDigits) + writer;
  } while (!live_ids().ids.insert(id_).second);
}

Claim Claim::after(const WriteId& newest) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  constexpr uint64_t kRoomForRemovals = 1000;
  return Claim(
      std::max<uint64_t>(now / std::chrono::microseconds(1), time_in(newest) + kRoomForRemovals));
}

Claim Claim::right_after(const WriteId& id) { return Claim(time_in(id) + 1); }

void Claim::release() {
  const std::scoped_lock lock(live_ids().mutex);
  live_ids().ids.erase(id_);
}

std::optional<WriteId> id_in(std::string_view name, std::string_view prefix,
                             std::string_view suffix) {
  constexpr size_t kDigits = kTimeDigits + kHostDigits + kProcessDigits;
  if (name.size() != prefix.size() + kDigits + suffix.size() || !name.starts_with(prefix) ||
      !name.ends_with(suffix)) {
    return std::nullopt;
  }
  const WriteId id(name.substr(prefix.size(), kDigits));
  return id.find_first_not_of("0123456789abcdef") == WriteId::npos ? std::optional(id)
                                                                   : std::nullopt;
}

bool has_ended(const WriteId& id) {
  if (id.substr(kTimeDigits, kHostDigits) != host_digits()) {
    return false;
  }
  const pid_t process = std::stoi(id.substr(kTimeDigits + kHostDigits), nullptr, 16);
  if (process == ::getpid()) {
    const std::scoped_lock lock(live_ids().mutex);
    return !live_ids().ids.contains(id);
  }
  // One that its parent has not yet collected is a zombie.
  const std::string status = first_line(c10::str("/proc/", process, "/stat"));
  return status.substr(status.rfind(')') + 1).starts_with(" Z") ||
         (::kill(process, 0) != 0 && errno == ESRCH);
}

bool is_unchanged_since(Store& store, const Path& path, FileTime time) {
  std::optional<FileTime> newest;
  store.walk(path, [&](const Path&, const Store::Status& status) {
    // A bucket keeps no times for folders, and its mount makes some up.
    if (!status.is_folder || !newest) {
      newest = std::max(newest.value_or(FileTime()), status.modified);
    }
  });
  return newest < time;
}

}  // namespace shardine::detail
