#pragma once

// The test program defines the C library's file operations itself, and passes them on. So it can
// make any one of them fail, with no hook in Shardine.

#include <functional>
#include <string>

struct FileFaults {
  /// Only operations on paths that hold this are counted. Empty, none are.
  std::string mark = {};
  /// Which of them fails, from 0.
  int failing = -1;
  /// Whether all after it fail too, which leaves the files as a kill would.
  bool is_for_good = false;
  /// As on NFS.
  bool refuses_exchange = false;
  /// A letter for each operation so far: open, mkdir, write, read, sync, rename, exchange, unlink,
  /// and d for rmdir.
  std::string log = {};
};

FileFaults& file_faults();
