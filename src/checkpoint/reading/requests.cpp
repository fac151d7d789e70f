#include "checkpoint/reading/requests.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <future>

namespace shardine::detail {
namespace {

/// A range of a file, which one request has read.
class Excerpt final : public Store::Reader {
 public:
  Excerpt(const Store::Reader& file, Range range)
      : file_(file), begin_(range.begin), bytes_(file.read(range.begin, range.size)) {}

  [[nodiscard]] const Path& path() const override { return file_.path(); }
  [[nodiscard]] int64_t size() const override { return file_.size(); }
  void read(int64_t offset, std::span<char> bytes) const override {
    bytes_.copy(bytes.data(), bytes.size(), offset - begin_);
  }

 private:
  const Store::Reader& file_;
  int64_t begin_;
  std::string bytes_;
};

}  // namespace

void read_in_requests(const Store::Reader& file, std::span<const Range> ranges,
                      c10::function_ref<void(const Store::Reader&, size_t)> visit) {
  // S3's guidelines advise ranges of 8 to 16 MB, over several connections.
  constexpr int64_t kRequestBytes = int64_t{16} << 20;
  constexpr size_t kRequestsAtOnce = 8;
  std::vector<std::pair<Range, std::vector<size_t>>> runs;
  for (size_t index = 0; index < ranges.size(); ++index) {
    const Range own = ranges[index];
    if (runs.empty() || own.begin > runs.back().first.begin + runs.back().first.size ||
        own.begin + own.size > runs.back().first.begin + kRequestBytes) {
      runs.emplace_back(own, std::vector<size_t>());
    }
    auto& [range, members] = runs.back();
    range.size = std::max(range.size, own.begin + own.size - range.begin);
    members.push_back(index);
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    const auto stop_the_others = c10::make_scope_exit([&] { next = runs.size(); });
    for (size_t run = next++; run < runs.size(); run = next++) {
      const Excerpt excerpt(file, runs[run].first);
      for (const size_t index : runs[run].second) {
        visit(excerpt, index);
      }
    }
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min(kRequestsAtOnce, runs.size())) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& other : others) {
    other.get();
  }
}

}  // namespace shardine::detail
