#pragma once

#include <shardine/detail/variable.h>
#include <shardine/optim/grad_scaler.h>
#include <shardine/optim/schedule.h>
#include <shardine/sharded.h>

#include <concepts>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace shardine {

namespace detail {
class PendingSave;
struct StateAccess;
}  // namespace detail

/// Something that a checkpoint holds. It refers to the thing, which must outlive it.
class Stateful {
 public:
  // NOLINTBEGIN(*-explicit-constructor)
  Stateful(const ShardedModel& model) : target_(model) {}
  /// A module that is not sharded.
  Stateful(const torch::nn::Module& module) : target_(&module) {}
  template <std::derived_from<torch::nn::Module> Module>
  Stateful(const torch::nn::ModuleHolder<Module>& module) : Stateful(*module) {}
  template <std::derived_from<torch::nn::Module> Module>
  Stateful(const std::shared_ptr<Module>& module) : Stateful(*module) {}
  Stateful(optim::Optimizer& optimizer) : target_(&optimizer) {}
  Stateful(GradScaler& scaler) : target_(&scaler) {}
  Stateful(optim::Schedule& schedule) : target_(&schedule) {}
  /// A load fills it in place.
  Stateful(const at::Tensor& tensor) : target_(Shard(tensor)) {}
  Stateful(const Shard& shard) : target_(shard) {}

  /// A number, a flag, a string, or a vector of `int64_t` or `double`.
  template <detail::IsPlain T>
  Stateful(const T& constant)
      : target_(detail::Variable{
            [plain = detail::Plain(detail::PlainOf<T>(constant))] { return plain; }}) {}
  template <detail::IsPlain T>
    requires(!std::is_const_v<T> && std::assignable_from<T&, detail::PlainOf<T>>)
  Stateful(T& variable)
      : target_(detail::Variable{
            [&variable] { return detail::Plain(detail::PlainOf<T>(variable)); },
            [&variable](const detail::Plain& plain, bool is_real) {
              const auto& value = std::get<detail::PlainOf<T>>(plain);
              if (is_real) {
                variable = static_cast<T>(value);
              }
              return !std::integral<T> || detail::PlainOf<T>(static_cast<T>(value)) == value;
            }}) {}
  // NOLINTEND(*-explicit-constructor)

 private:
  friend struct detail::StateAccess;
  using Target = std::variant<ShardedModel, const torch::nn::Module*, optim::Optimizer*,
                              GradScaler*, optim::Schedule*, Shard, detail::Variable>;

  Target target_;
  /// Of a model: whether a tensor of this name is left out.
  std::function<bool(const std::string&)> leaves_out_;
};

/// A model without the parameters that are frozen at the time of the save or load. Load it the same
/// way, into a model that has those weights already.
[[nodiscard]] Stateful without_frozen(const ShardedModel& model);

struct NamedStateful {
  std::string name;
  Stateful stateful;
};

/// `{{"model", model}, {"optimizer", optimizer}, {"step", step}}`
using State = std::vector<NamedStateful>;

struct SaveOptions {
  /// After the save, leaves only this many of the run's checkpoints beside it: those whose names
  /// differ from its own in the number of the step alone. A name that leaves that in doubt is
  /// refused.
  std::optional<int64_t> keep = {};
  /// The ranks that take part. Unset, they are those of the first sharded thing in the state. With
  /// none, they are the launched ranks if all of them make this call, and else this rank is alone;
  /// it waits for the others' next collective call to learn which. `Group()` is alone at once.
  std::optional<Group> group = {};
};

/// Collective: writes the state, and each rank's random state, to a folder that all ranks see. An
/// earlier checkpoint there is replaced only once the new one is complete and on the disk, and any
/// other folder that is not empty is refused. If it fails on one rank, it throws on all.
void save(const std::filesystem::path& path, const State& state, const SaveOptions& options = {});

/// A save that is under way. Its destructor waits, and prints an error that nobody has seen. Unless
/// a later save or load throws that error, the process then exits with status 1.
class Saving {
 public:
  /// One that is done.
  Saving() = default;
  Saving(Saving&&) noexcept = default;
  Saving& operator=(Saving&& other) noexcept {
    std::swap(pending_, other.pending_);
    return *this;
  }
  ~Saving();

  [[nodiscard]] bool done() const;
  /// Throws if the save failed. It is not collective. Without this call, the next save or load
  /// waits and throws that error.
  void wait() const;

 private:
  friend struct detail::StateAccess;
  explicit Saving(std::shared_ptr<detail::PendingSave> pending) : pending_(std::move(pending)) {}

  std::shared_ptr<detail::PendingSave> pending_;
};

/// Collective: as `save`, but it returns once each rank has copied its part to host memory.
[[nodiscard]] Saving async_save(const std::filesystem::path& path, const State& state,
                                const SaveOptions& options = {});

struct LoadOptions {
  /// Whether a model and its saved state must have the same names.
  bool strict = true;
  /// Unset, random state is restored if an optimizer is.
  std::optional<bool> random_state = {};
  std::optional<Group> group = {};
};

/// The names that only a model has, and that only the files have. Empty after a strict load.
struct UnmatchedKeys {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

/// Collective: fills the state, which may be part of what was saved, at any world size and under
/// any strategy. If a file is damaged or anything does not fit, all ranks throw and nothing has
/// changed.
UnmatchedKeys load(const std::filesystem::path& path, const State& state,
                   const LoadOptions& options = {});

/// The newest checkpoint in a folder, or the folder itself if it is one. It warns of one whose
/// manifest or headers are damaged and passes it over, and throws if that leaves none.
[[nodiscard]] std::optional<std::filesystem::path> latest_checkpoint(
    const std::filesystem::path& folder);

struct PretrainedOptions {
  bool strict = true;
  /// The model's name for a key of the files, or none to pass it over.
  std::function<std::optional<std::string>(const std::string& key)> rename = {};
  std::optional<Group> group = {};
};

/// Collective: fills a model from a safetensors file, a state dict of `torch.save`, a Hugging Face
/// index of either, or a folder with one of those. Nothing in a file runs as code. Each rank reads
/// only its rows. Tensors on the meta device get host memory.
UnmatchedKeys load_pretrained(const Stateful& model, const std::filesystem::path& path,
                              const PretrainedOptions& options = {});

struct ExportOptions {
  /// More than this is split into several files and an index.
  int64_t max_file_bytes = 5'000'000'000;
  std::optional<Group> group = {};
  /// The key in the files for a name of the model, or none to leave that tensor out.
  std::function<std::optional<std::string>(const std::string& name)> rename = {};
  /// What floating-point tensors are cast to. Unset, each keeps its own.
  std::optional<c10::ScalarType> dtype = {};
  /// How the names of the files start. peft reads "adapter_model".
  std::string file_stem = "model";
};

/// Collective: rank 0 writes a model's weights in Hugging Face's layout, one tensor at a time. They
/// replace the folder's weights all at once, and its other files stay.
void export_model(const Stateful& model, const std::filesystem::path& folder,
                  const ExportOptions& options = {});

}  // namespace shardine
