#pragma once

// A simulated accelerator of eight devices, registered as PrivateUse1 under the name "simulated".
//
// Its memory is the host's and its operations run at once, so results never show a missing wait.
// Instead it follows what happens before what, and reports two accesses to the same bytes that
// nothing orders as a race. Allocating and freeing count as writes by the allocating stream, as
// they must under a caching allocator. Pinned memory is protected while a copy may still use it, so
// the host's accesses are checked too. A kernel or a collective that is queued on one device and
// uses the memory of another is reported as well. An event is done only once the host has waited
// for it, or for something after it.
//
// The functions have C names, so that Python can call them.

#include <cstdint>

extern "C" {

struct SimulatedCounts {
  int64_t host_syncs;   ///< the host waited for a stream to drain
  int64_t event_waits;  ///< the host waited for an event
  int64_t bytes_in_use;
  int64_t peak_bytes;  ///< since the counts were last read
  int64_t bytes_to_device;
  int64_t bytes_to_host;
  int64_t kernels;  ///< launches of Shardine's own
  /// Of the bytes copied to or from the host, those that went on the program's stream.
  int64_t bytes_on_default_stream;
  /// What Shardine's checksum kernel has read on the program's stream, and on others.
  int64_t bytes_checked_on_default_stream;
  int64_t bytes_checked_elsewhere;
};

/// Call it before the first backward.
void simulated_install();
/// Whether Shardine finds one-pass kernels, and a plugin's backend, for this device.
void simulated_offer_kernels(bool on);
void simulated_offer_backend(bool on);
/// Its devices can no longer run those kernels, for this reason.
void simulated_refuse_kernels(const char* reason);
/// This thread's current device.
int simulated_device();
void simulated_set_device(int index);
/// Gives a Gloo process group a backend for this device.
void simulated_attach(const char* group_name);

SimulatedCounts simulated_counts();
/// The races since the last call, a line each.
const char* simulated_take_races();
/// Every wait that Shardine has asked for, as a line "file:line" each.
const char* simulated_waits();
/// From now on that wait does nothing. An empty name restores it.
void simulated_drop_wait(const char* name);
void simulated_synchronize();
}
