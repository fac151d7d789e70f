#include "comm/shared/mapping.h"

#include <c10/util/ScopeExit.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <array>
#include <atomic>
#include <iostream>
#include <memory>

namespace shardine::detail {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which glibc names only from 2.37 on

// An entry of /proc/self/pagemap. A page that this process copied on write is present or swapped,
// and no longer a page of the file.
bool is_private_copy(uint64_t entry) {
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62U;
  constexpr uint64_t kOfFile = uint64_t{1} << 61U;
  return (entry & kPresentOrSwapped) != 0 && (entry & kOfFile) == 0;
}

Descriptor open_page_map() {
  return Descriptor(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
}

std::atomic<bool>& page_map_was_missed() {
  static std::atomic<bool> was_missed = false;
  return was_missed;
}

}  // namespace

void warn_of_no_shared_memory(int rank, const std::string& problem) {
  static std::atomic_flag has_warned;
  if (!has_warned.test_and_set()) {
    const std::string reason = problem.substr(problem.find(' ') + 1);  // without "[shardine.…]"
    std::cerr << error_text("system", "rank ", rank, " has no shared memory: ", reason,
                            " The ranks of its host fall back on messages, through Gloo if need ",
                            "be, which is slower. Set SHARDINE_SHARED_MEMORY=0 to choose that.\n");
  }
}

bool can_read_page_map() {
  uint64_t entry = 0;
  return ::pread(open_page_map().get(), &entry, sizeof(entry), 0) == sizeof(entry);
}

bool has_missed_page_map() { return page_map_was_missed(); }

Descriptor make_memory_file(size_t bytes) {
  // The kernel would answer with a signal that ends the process.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw Error(
        error_text("system", "could not make ", readable_bytes(static_cast<int64_t>(bytes)),
                   " of shared memory, which is above the limit on file size (ulimit -f)."));
  }
  Descriptor file(checked(::memfd_create("shardine", MFD_CLOEXEC), "make shared memory"));
  checked(::ftruncate(file.get(), static_cast<off_t>(bytes)), "size shared memory");
  return file;
}

Mapping::Mapping(const Descriptor& file, size_t bytes, Writes writes) : bytes_(bytes) {
  const int flags = writes == Writes::kShared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
  // A huge page needs an address that is aligned as its offset in the file is.
  size_t room = bytes + kHugePage;
  reserved_ = ::mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  checked(reserved_ == MAP_FAILED ? -1 : 0, "map shared memory");
  auto undo = c10::make_scope_exit([&] { ::munmap(reserved_, bytes + kHugePage); });
  void* data = reserved_;
  std::align(kHugePage, bytes, data, room);
  data = ::mmap(data, bytes, PROT_NONE, flags | MAP_FIXED, file.get(), 0);
  checked(data == MAP_FAILED ? -1 : 0, "map shared memory");
  if (writes == Writes::kPrivate) {
    ::munlock(data, bytes);  // after `mlockall`, the kernel would copy every page that is writable
  }
  checked(::mprotect(data, bytes, PROT_READ | PROT_WRITE), "map shared memory");
  undo.release();
  data_ = static_cast<std::byte*>(data);
}

Mapping::~Mapping() { ::munmap(reserved_, bytes_ + kHugePage); }

void Mapping::use_huge_pages(int part, int parts) const {
  const size_t pages = bytes_ / kHugePage;
  for (size_t page = pages * part / parts; page < pages * (part + 1) / parts; ++page) {
    ::madvise(data_ + (page * kHugePage), kHugePage, kCollapse);
  }
}

std::vector<Range> Mapping::written() const {
  const int64_t page_size = ::sysconf(_SC_PAGESIZE);
  const int64_t pages = (static_cast<int64_t>(bytes_) + page_size - 1) / page_size;
  const int64_t first_page = reinterpret_cast<intptr_t>(data_) / page_size;
  const Descriptor pagemap = open_page_map();
  std::vector<Range> ranges;
  std::array<uint64_t, 4096> entries{};
  constexpr auto kEntrySize = static_cast<int64_t>(sizeof(uint64_t));
  for (int64_t page = 0; page < pages;) {
    const int64_t wanted = std::min<int64_t>(pages - page, entries.size());
    const int64_t got = ::pread(pagemap.get(), entries.data(), wanted * kEntrySize,
                                (first_page + page) * kEntrySize) /
                        kEntrySize;
    if (got <= 0) {
      page_map_was_missed() = true;
      return {{.begin = 0, .size = pages * page_size}};
    }
    for (int64_t i = 0; i < got; ++i, ++page) {
      if (!is_private_copy(entries[i])) {
        continue;
      }
      if (ranges.empty() || ranges.back().begin + ranges.back().size != page * page_size) {
        ranges.push_back({.begin = page * page_size, .size = 0});
      }
      ranges.back().size += page_size;
    }
  }
  return ranges;
}

void Mapping::discard(Range range) const {
  ::munlock(data_, bytes_);  // the program may have called `mlockall` since
  checked(::madvise(data_ + range.begin, range.size, MADV_DONTNEED), "discard edited pages");
}

}  // namespace shardine::detail
