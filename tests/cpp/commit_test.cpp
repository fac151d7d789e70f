// Jobs that share a folder, with their file operations in seeded random orders.
// SHARDINE_TEST_ORDERS=5000 makes the long run.

#include "checkpoint/store/commit.h"

#include "base/environment.h"
#include "checkpoint/format/crc.h"
#include "checkpoint/reading/opening.h"
#include "checkpoint/reading/series.h"
#include "folder.h"

#include <condition_variable>
#include <random>
#include <thread>

namespace {

using shardine::detail::Access;
using shardine::detail::Path;
using shardine::detail::Store;

/// Lets one of several threads run at a time, and now and then another.
class Turns {
 public:
  explicit Turns(uint32_t seed) : random_(seed), patience_(2 << (seed % 6)) {}

  void run(const std::vector<std::function<void()>>& jobs) {
    std::vector<std::jthread> threads;
    std::unique_lock lock(mutex_);
    for (const auto& job : jobs) {
      running_.push_back(threads
                             .emplace_back([&] {
                               pass();
                               EXPECT_NO_THROW(job());
                               const std::scoped_lock inner(mutex_);
                               std::erase(running_, std::this_thread::get_id());
                               choose();
                             })
                             .get_id());
    }
    choose();
    lock.unlock();
  }

  void pass() {
    std::unique_lock lock(mutex_);
    if (turn_ == std::this_thread::get_id() && random_() % patience_ == 0) {
      choose();
    }
    changed_.wait(lock, [&] { return running_.empty() || turn_ == std::this_thread::get_id(); });
  }

 private:
  void choose() {
    turn_ = running_.empty() ? std::thread::id() : running_[random_() % running_.size()];
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread::id> running_;
  std::thread::id turn_;
  std::mt19937 random_;
  uint32_t patience_;
};

/// The local store, with a turn for each call.
class SharedStore final : public Store {
 public:
  enum class Renames : uint8_t { kAll, kFiles, kNothing };

  SharedStore(Turns& turns, Renames renames) : turns_(turns), renames_(renames) {}

  std::optional<Status> status(const Path& path) override { return next().status(path); }
  std::optional<std::vector<std::string>> list(const Path& path) override {
    return next().list(path);
  }
  std::unique_ptr<Reader> open(const Path& path) override { return next().open(path); }
  std::unique_ptr<Writer> create(const Path& path, const std::optional<Access>& access) override {
    auto file = next().create(path, access);
    turns_.pass();
    return file;
  }
  void make_folder(const Path& path, const std::optional<Access>& access) override {
    next().make_folder(path, access);
  }
  void sync(const Path& /*path*/) override {}
  void remove(const Path& path) override { next().remove(path); }
  Move move(const Path& from, const Path& to) override {
    Store& store = next();
    const bool can = renames_ == Renames::kAll ||
                     (renames_ == Renames::kFiles && !std::filesystem::is_directory(from));
    return can ? store.move(from, to) : Move::kUnsupported;
  }

 private:
  Store& next() {
    turns_.pass();
    return shardine::detail::local_store();
  }

  Turns& turns_;
  Renames renames_;
};

/// What two ranks would save at that time.
void save_at(Store& store, const Path& path, int64_t time) {
  using namespace shardine::detail;  // NOLINT(google-build-using-namespace)
  Staging staging(store, path);
  Manifest manifest{.world_size = 2, .saved_at = time};
  const std::string file = lay_out_file({}, {{"time", std::to_string(time)}}).header;
  for (const int rank : {0, 1}) {
    const std::string name = shard_file_name(rank, staging.id());
    store.write_all(staging.folder() / name, file);
    manifest.files.push_back({name, std::ssize(file), crc_text(crc32c(file))});
  }
  staging.commit(manifest.text());
}

int64_t time_of(Store& store, const Path& path) {
  return shardine::detail::open_checked(store, path).manifest().saved_at;
}

class Commit : public InFolder {
 protected:
  void in_many_orders(const std::function<void(Turns&, Store&)>& test) {
    if (world().size() != 1) {
      GTEST_SKIP() << "its jobs are threads";
    }
    const int orders =
        std::stoi(shardine::detail::environment("SHARDINE_TEST_ORDERS").value_or("60"));
    for (int seed = 0; seed < orders && !HasFailure(); ++seed) {
      SCOPED_TRACE(c10::str("seed ", seed));
      std::filesystem::remove_all(folder);
      Turns turns(seed);
      SharedStore store(turns, static_cast<SharedStore::Renames>(seed / 6 % 3));
      test(turns, store);
    }
  }

  [[nodiscard]] int shard_files() const {
    return static_cast<int>(std::ranges::count_if(
        std::filesystem::recursive_directory_iterator(folder),
        [](const auto& entry) { return entry.path().extension() == ".safetensors"; }));
  }
};

TEST_F(Commit, JobsThatSaveToOnePathLeaveOneOfTheirLastSaves) {
  in_many_orders([&](Turns& turns, Store& store) {
    bool is_saved = false;
    const auto job = [&](int first) {
      return [&, first] {
        save_at(store, folder / "a", first);
        is_saved = true;
        save_at(store, folder / "a", first + 10);
      };
    };
    turns.run({job(1), job(2), job(3), [&] {
                 for (int reads = 0; reads < 20; ++reads) {
                   const bool was_saved = is_saved;
                   const auto latest = shardine::detail::latest_in(store, folder);
                   EXPECT_TRUE(latest ? time_of(store, latest->path()) > 0 : !was_saved);
                 }
               }});
    EXPECT_GT(time_of(store, folder / "a"), 10);
    EXPECT_EQ(shard_files(), 2);
    EXPECT_EQ(store.names_in(folder), std::vector<std::string>{"a"});
  });
}

TEST_F(Commit, JobsThatKeepOneNeverRemoveTheNewest) {
  in_many_orders([&](Turns& turns, Store& store) {
    int64_t clock = 0;
    const auto save = [&](const char* name) {
      const int64_t time = ++clock;
      save_at(store, folder / name, time);
      shardine::detail::keep_last(store, folder / name, time, 1);
    };
    save("step-0");
    // Each replaces what the other is about to remove.
    const auto job = [&](const char* first, const char* second) {
      return [&, first, second] {
        save(first);
        save(second);
      };
    };
    turns.run({job("step-1", "step-0"), job("step-2", "step-1"), [&] {
                 for (int reads = 0; reads < 20; ++reads) {
                   EXPECT_TRUE(shardine::detail::latest_in(store, folder).has_value());
                 }
               }});
    const auto latest = shardine::detail::latest_in(store, folder);
    EXPECT_GE(latest ? latest->manifest().saved_at : 0, clock - 1);
    save("step-3");
    EXPECT_EQ(shard_files(), 2);
  });
}

}  // namespace
