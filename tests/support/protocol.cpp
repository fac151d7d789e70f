// The shared-memory protocol with threads as ranks, since ThreadSanitizer sees one process alone.
// It also tells memory apart by address, so the linker routes `mmap` here, and all ranks get one
// view of a file.

#include "comm/communicator.h"
#include "comm/connect.h"
#include "engine/route/staged_reducer.h"

#include <shardine/error.h>

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <sys/mman.h>
#include <sys/stat.h>

#include <mutex>
#include <random>
#include <thread>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
extern "C" void* __real_mmap(void*, size_t, int, int, int, off_t);

extern "C" void* __wrap_mmap(void* at, size_t bytes, int access, int flags, int file, off_t from) {
  static std::mutex mutex;
  static std::map<ino_t, void*> views;
  struct stat status{};
  if (::fstat(file, &status) != 0) {
    return __real_mmap(at, bytes, access, flags, file, from);
  }
  const std::scoped_lock lock(mutex);
  void*& view = views[status.st_ino];
  return view = view != nullptr ? view : __real_mmap(at, bytes, access, flags, file, from);
}

extern "C" int __wrap_munmap(void* /*at*/, size_t /*bytes*/) { return 0; }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)

namespace shardine::detail {
namespace {

void on_threads(int ranks, const std::function<void(const Group&)>& body) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      at::set_num_threads(1);
      const Group group =
          connect(store, {.rank = rank, .size = ranks, .timeout = std::chrono::minutes(2)});
      ASSERT_EQ(group.transport(), "shared memory");
      body(group);
      group.barrier();
    });
  }
}

/// Mostly small, and at times larger than a ring of that many bytes.
int64_t any_size(std::mt19937& random, int64_t ring) {
  return 1 + static_cast<int64_t>(random() % (random() % 8 == 0 ? ring / 2 : 20'000));
}

/// Small whole numbers, whose sums are exact.
at::Tensor values_of(int64_t size, int rank) {
  return at::arange(size).remainder_(1000).add_(rank).to(at::kFloat);
}

/// One backward's reductions. `shared` draws what the ranks agree on, and `own` the timing.
void reduce(const Group& group, StagedReducer& reducer, std::mt19937 shared, std::mt19937& own,
            bool fails) {
  const Site site{"backward", "a backward"};
  reducer.before_opening();
  group.communicator().agree(site);
  reducer.after_opening();
  std::vector<std::pair<at::Tensor, at::Tensor>> sums;
  for (int index = 0; index < 8; ++index) {
    const int64_t size = any_size(shared, kStagingPerRank);
    const auto without_gradient = static_cast<int>(shared() % 8);
    const ShardSpec spec({size}, RankMesh(group, group.size()));
    const Range rows = spec.rows();
    const at::Tensor sum = at::zeros({rows.size});
    at::Tensor expected = at::zeros({size});
    for (int rank = 0; rank < group.size(); ++rank) {
      expected.add_(values_of(size, rank), rank == without_gradient ? 0 : 1);
    }
    sums.emplace_back(sum, expected.narrow(0, rows.begin, rows.size));
    reducer.offer({.spec = spec,
                   .dtype = at::kFloat,
                   .device = at::kCPU,
                   .scale = 1,
                   .gradient = group.rank() == without_gradient ? at::Tensor()
                                                                : values_of(size, group.rank()),
                   .target = [sum] { return SumTarget{.rows = sum}; },
                   .unit = "unit"});
    if (const auto choice = own() % 3; choice > 0) {
      choice == 1 ? reducer.poll(site) : reducer.advance(site);
    }
    if (fails && index == 4) {
      group.communicator().fail(site, "on purpose");
      throw Error("on purpose");
    }
  }
  reducer.finish(site, [] {});
  group.communicator().agree(site);
  for (const auto& [sum, expected] : sums) {
    EXPECT_TRUE(sum.equal(expected));
  }
}

class Protocol : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Protocol, testing::Values(2, 3, 4));

TEST_P(Protocol, CarriesMessagesOfAnySize) {
  on_threads(GetParam(), [](const Group& group) {
    std::mt19937 shared(group.size());
    for (int round = 0; round < 100; ++round) {
      const int64_t size = any_size(shared, 1 << 20);
      const int from = round % group.size();
      EXPECT_TRUE(
          group.broadcast(values_of(size, group.rank()), from).equal(values_of(size, from)));
    }
  });
}

TEST_P(Protocol, SumsGradientsAlsoAfterARankHasFailed) {
  on_threads(GetParam(), [](const Group& group) {
    Communicator& communicator = group.communicator();
    StagedReducer reducer(communicator, dynamic_cast<SharedTransport&>(communicator.transport()));
    std::mt19937 own(group.rank());
    for (int round = 0; round < 9; ++round) {
      const std::mt19937 shared(round);
      if (round % 3 == 1) {
        const bool fails = group.rank() == round % group.size();
        EXPECT_THROW(reduce(group, reducer, shared, own, fails), Error);
        reducer.abandon();
      } else {
        reduce(group, reducer, shared, own, /*fails=*/false);
      }
    }
  });
}

}  // namespace
}  // namespace shardine::detail
