#pragma once

// This defines the C library's file operations itself, and passes them on. So it can make any one
// of them fail, or act as other file systems do, with no hook in Shardine. The C++ tests link it,
// and file_system.py preloads it.

#include <cerrno>
#include <string>

struct FileFaults {
  /// Only paths that hold this are affected. Empty, none are.
  std::string mark = {};
  /// Which operation fails, from 0.
  int failing = -1;
  /// Whether all after it fail too; and whether the process is killed there instead, in which case
  /// only those count that change something.
  int is_for_good = 0;
  int kills = 0;

  /// As in a lower layer of an overlay mount.
  int renames_no_folder = 0;
  /// As on SMB or exFAT.
  int has_no_links = 0;
  /// As on Mountpoint for S3: no rename, link or mode, and a file is written once, in order.
  int is_bucket = 0;
  /// As on NFS: for how many milliseconds a path that was not found stays so.
  int caches_misses = 0;
  /// Not 0, the process seems to be on a host of that number, whose locks are its own.
  int host = 0;
  /// The `errno` of the operation that fails.
  int error = ENOSPC;

  /// A letter for each operation so far: open, create, mkdir, write, read, sync, n for rename,
  /// link, unlink, and d for rmdir.
  std::string log = {};
};

FileFaults& file_faults();
