#pragma once

#include "base/descriptor.h"
#include "base/range.h"

#include <cstddef>
#include <string>
#include <vector>

namespace shardine::detail {

/// A file in memory. It has no name in any file system, so it goes with its last user, and the
/// small /dev/shm of a container does not limit it.
Descriptor make_memory_file(size_t bytes);

/// Says on standard error, once in a process, that this rank takes a slower way for that reason.
void warn_of_no_shared_memory(int rank, const std::string& problem);

/// Whether the kernel says which pages a private view has written. gVisor does not, and Linux does
/// not after `setuid`.
bool can_read_page_map();
/// Whether `Mapping::written` has had to do without.
bool has_missed_page_map();

/// A view of a memory file.
class Mapping {
 public:
  enum class Writes : uint8_t {
    kShared,   ///< every process sees them
    kPrivate,  ///< the view follows the file, but keeps a page that it writes to itself
  };

  Mapping(const Descriptor& file, size_t bytes, Writes writes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// The byte ranges of the pages that a private view has written, in order. Where the kernel does
  /// not say, that is all of them.
  [[nodiscard]] std::vector<Range> written() const;
  /// Makes written pages follow the file again.
  void discard(Range range) const;

  /// Asks the kernel to back and map the `part`-th of `parts` stretches with huge pages, which
  /// spare matrix products their TLB misses. Kernels before 6.1 decline, and so may any other.
  void use_huge_pages(int part = 0, int parts = 1) const;

 private:
  void* reserved_;
  std::byte* data_;
  size_t bytes_;
};

}  // namespace shardine::detail
