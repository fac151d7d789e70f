#include "checkpoint/weights/weights_writer.h"

#include "checkpoint/store/commit.h"
#include "checkpoint/store/files.h"
#include "checkpoint/weights/weights_files.h"

#include <algorithm>
#include <iomanip>
#include <numeric>
#include <set>

namespace shardine::detail {
namespace {

constexpr const char* kIndexSuffix = ".safetensors.index.json";
constexpr const char* kStemCharacters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";

/// How the names of the files start, for the library that has written this configuration.
const char* stem_for(const std::map<std::string, std::string>& attachments) {
  const auto config = attachments.find("config.json");
  const bool is_of_diffusers =
      config != attachments.end() && parse_json(config->second).contains("_diffusers_version");
  return is_of_diffusers ? kDiffusersStem : "model";
}

/// Readers prefer the stem "model", so those files never stay beside diffusers'.
Patterns files_of_an_export(const std::string& own_stem) {
  const std::string digits = "[0-9][0-9][0-9][0-9][0-9]";
  Patterns patterns;
  for (const std::string& stem :
       std::set<std::string>{own_stem == kDiffusersStem ? "model" : own_stem, own_stem}) {
    patterns.insert(patterns.end(), {stem + ".safetensors", stem + kIndexSuffix,
                                     c10::str(stem, "-", digits, "-of-", digits, ".safetensors")});
  }
  return patterns;
}

std::string five_digits(size_t number) { return c10::str(std::setfill('0'), std::setw(5), number); }

/// The tensors of each file.
std::vector<std::span<const NamedType>> split_into_files(std::span<const NamedType> tensors,
                                                         int64_t most_bytes) {
  std::vector<std::span<const NamedType>> files;
  size_t begin = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    bytes += tensors[i].type.bytes();
    if (bytes > most_bytes && i > begin) {
      files.push_back(tensors.subspan(begin, i - begin));
      begin = i;
      bytes = tensors[i].type.bytes();
    }
  }
  files.push_back(tensors.subspan(begin));
  return files;
}

FileLayout lay_out_weights(std::span<const NamedType> tensors) {
  return lay_out_file(tensors, {{"format", "pt"}});
}

}  // namespace

WeightsWriter::WeightsWriter(const Path& folder, const std::vector<NamedType>& tensors,
                             int64_t max_file_bytes, std::map<std::string, std::string> attachments,
                             const std::string& stem)
    : attachments_(std::move(attachments)), stem_(stem.empty() ? stem_for(attachments_) : stem) {
  if (stem_.find_first_not_of(kStemCharacters) != std::string::npos) {
    throw Fault("file_stem may have only letters, digits, '_' and '-', got ", in_quotes(stem_));
  }
  require("export", max_file_bytes > 0, "max_file_bytes must be positive",
          static_cast<double>(max_file_bytes));
  if (has_checkpoint(folder)) {
    throw Fault(folder.string(), " is a checkpoint. Export to another folder");
  }
  if (attachments_.contains("config.json") &&
      path_exists(expanded(folder) / "adapter_config.json")) {
    throw Fault(folder.string(), " holds an adapter, which from_pretrained would apply to these ",
                "weights. Export to another folder, or remove the adapter's files");
  }
  const auto files = split_into_files(tensors, max_file_bytes);
  Json weight_map = Json::object();
  int64_t bytes = 0;
  for (const std::span<const NamedType> file : files) {
    const std::string number =
        c10::str("-", five_digits(outputs_.size() + 1), "-of-", five_digits(files.size()));
    outputs_.push_back(
        {stem_ + (files.size() > 1 ? number : "") + ".safetensors", lay_out_weights(file)});
    for (const auto& [name, type] : file) {
      weight_map[name] = outputs_.back().name;
      bytes += type.bytes();
    }
  }
  index_ = Json{{"metadata", {{"total_size", bytes}}}, {"weight_map", weight_map}}.dump(2) + "\n";
  folder_.emplace(folder, files_of_an_export(stem_));
}

std::vector<size_t> WeightsWriter::order_of(const std::vector<NamedType>& tensors,
                                            int64_t max_file_bytes) {
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  for (const std::span<const NamedType> file : split_into_files(tensors, max_file_bytes)) {
    const size_t first = file.data() - tensors.data();
    const std::vector<int64_t> offsets = lay_out_weights(file).offsets;
    std::ranges::stable_sort(std::span(order).subspan(first, file.size()), {},
                             [&](size_t index) { return offsets[index - first]; });
  }
  return order;
}

// NOLINTBEGIN(*-optional-access)
void WeightsWriter::start_next_file() {
  if (file_) {
    file_->finish();
  }
  const Output& next = outputs_.at(started_++);
  file_ = store_of(folder_->path()).create(folder_->path() / next.name, {});
  file_->append(next.layout.header);
  bytes_left_ = next.layout.size - std::ssize(next.layout.header);
}

void WeightsWriter::append(std::string_view bytes) {
  if (bytes.empty()) {
    return;
  }
  while (bytes_left_ == 0) {
    start_next_file();
  }
  file_->append(bytes);
  bytes_left_ -= std::ssize(bytes);
}

void WeightsWriter::finish() {
  Store& store = store_of(folder_->path());
  while (started_ < outputs_.size()) {
    start_next_file();
  }
  file_->finish();
  for (const auto& [name, text] : attachments_) {
    store.remove(folder_->path() / name);  // where it writes in place
    store.write_all(folder_->path() / name, text);
  }
  if (outputs_.size() > 1) {
    store.write_all(folder_->path() / (stem_ + kIndexSuffix), index_);
  }
  folder_->commit(files_of_an_export(stem_));
  folder_.reset();
}
// NOLINTEND(*-optional-access)

}  // namespace shardine::detail
